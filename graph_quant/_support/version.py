"""The library's version and that of the files it writes."""

__version__ = "0.1.0"

# Covers the op schemas, the weight layout, the metadata and the state_dict keys.
FORMAT_VERSION = 2
