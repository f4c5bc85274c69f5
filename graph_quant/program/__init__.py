"""`Program`, the one form of all that graph-quant compiles, and the ops that run one natively."""

# Importing it registers the op.
from graph_quant.program import decode_op  # noqa: F401
