"""`python -m kcache`, which is the `kcache` command."""

import sys

from kcache.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
