"""Resource identity, selectors, packed objects, lazy models and errors. No I/O."""
