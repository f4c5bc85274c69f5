"""`Program`, the one form of all that graph-quant compiles, and the ops that run one natively."""

# Importing it registers the `decode` op, and through its imports `run` and `hold`.
from graph_quant.program import decode_op  # noqa: F401
