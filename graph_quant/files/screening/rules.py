"""What both kinds of archive may call."""

# Those of other libraries may do anything. torchvision keeps its ops on files in another one.
OP_NAMESPACES = ("aten", "prim", "prims", "graph_quant", "torchvision")
# The ops in those that reach outside the model: to files, to Python or to other machines.
FORBIDDEN_OPS = ("save", "from_file", "PythonOp", "rpc_async", "rpc_remote", "rpc_sync")


class Suspicious(Exception):
    """The message says what was found, as in "it calls aten::save"."""


def quoted(text: object) -> str:
    """A file's own text, short and with no control characters."""
    return ascii(str(text)[:80])
