"""What kcache knows of other processes, and what it shows them."""

REPORT_TREE = "KCACHE_REPORT_TREE"
"""The variable by which a process's descendants mark their counts for its report."""
PROXY_FILE = "KCACHE_PROXY_FILE"
"""The variable in which `kcache run` names the file that describes its proxy."""
