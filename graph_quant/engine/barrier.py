"""Sees the ops that run while others wait, and lets those go first where the order matters.

Most recordings copy their inputs, and need no barrier. A replay and a growing cache do not.
"""

from collections.abc import Callable, Sequence

from torch import Tensor

from graph_quant._support.calls import Args, Kwargs
from graph_quant._support.compat import torch_dispatch, torch_ops
from graph_quant.engine.pending import Pending, dispatch_now
from graph_quant.graph.nodes import aten

# They change their running statistics, which their schemas do not say.
_UNDECLARED_WRITERS = (aten.batch_norm, aten.native_batch_norm, aten.instance_norm)

BeforeOp = Callable[[torch_ops.OpOverload, Args, Kwargs], None]


def may_write_to(op: torch_ops.OpOverload, args: Args, kwargs: Kwargs) -> list[Tensor] | None:
    """None if there is no telling."""
    if getattr(op, "namespace", None) not in ("aten", "prim", "graph_quant"):
        return None
    if op.overloadpacket in _UNDECLARED_WRITERS:
        given = torch_ops.named_arguments(op, args, kwargs)
        return None if given.get("training") or given.get("use_input_stats") else []
    written = torch_ops.written_arguments(op, lambda: torch_ops.named_arguments(op, args, kwargs))
    return [x for x in written if isinstance(x, Tensor)]


class Barrier(torch_ops.OpWatcher):
    """Calls `before_op` ahead of each op that runs at once."""

    def __init__(self, before_op: BeforeOp) -> None:
        self.before_op: BeforeOp | None = before_op

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """A part of the model that is under `torch.compile` then runs as it is."""
        return False

    def __torch_dispatch__(
        self,
        op: torch_ops.OpOverload,
        types: Sequence[type],
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> object:
        kwargs = kwargs or {}
        with torch_dispatch.without_function_modes():
            if self.before_op:
                self.before_op(op, args, kwargs)
            return dispatch_now(op, args, kwargs) if Pending in types else op(*args, **kwargs)

    def close(self) -> None:
        torch_dispatch.pop_dispatch_mode(self)
        self.before_op = None
