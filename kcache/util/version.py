"""The release. The package's metadata is built from this."""

VERSION = "0.2.0"
