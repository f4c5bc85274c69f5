"""Sees the ops that run while others wait, and lets those go first where the order matters."""

import functools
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


@functools.cache
def _only_reads(op: torch_ops.OpOverload) -> bool:
    if getattr(op, "namespace", None) not in ("aten", "graph_quant") or op is aten.detach.default:
        return False
    return not torch_ops.schema(op).is_mutable and op.overloadpacket not in _UNDECLARED_WRITERS


class Barrier(torch_ops.OpWatcher):
    """It costs each op a few microseconds, so it is lowered while nothing waits."""

    def __init__(self, before_op: BeforeOp, sees_every_op: bool) -> None:
        self.sees_every_op = sees_every_op
        self.before_op: BeforeOp | None = before_op
        self.is_raised = False
        self._blocks = torch_dispatch.InferenceBlocks()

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
            if self.before_op and (self.sees_every_op or not _only_reads(op)):
                self.before_op(op, args, kwargs)
            return dispatch_now(op, args, kwargs) if Pending in types else op(*args, **kwargs)

    def open(self, is_raised: bool) -> None:
        self._blocks.mark()
        if is_raised:
            self.raise_()

    def is_in_inference_block(self) -> bool:
        return self._blocks.is_inside_one()

    def raise_(self) -> bool:
        """Whether it now sees every op, and is alone in that.

        The end of an inference block restores whether torch looks for modes. So the barrier may
        neither come nor go inside one.
        """
        if self.is_raised:
            return torch_dispatch.dispatch_mode_count() == 1
        if torch_dispatch.dispatch_mode_count() or self._blocks.is_inside_one():
            return False
        self.is_raised = True
        torch_dispatch.push_dispatch_mode(self)
        return True

    def lower(self) -> None:
        if not self._blocks.is_inside_one() and torch_dispatch.pop_dispatch_mode(self):
            self.is_raised = False

    def close(self) -> None:
        torch_dispatch.pop_dispatch_mode(self)
        self._blocks.unmark()
        self.before_op = None
