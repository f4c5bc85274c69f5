"""Checks that what is about to be saved gives what the module gives."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, fx, nn

from graph_quant._support.compat import torch_script
from graph_quant._support.copying import Isolation
from graph_quant._support.errors import GraphQuantError, first_line
from graph_quant.capture.call import Call
from graph_quant.capture.running import is_close, outcome
from graph_quant.capture.signature import example_inputs
from graph_quant.graph.constants import origins
from graph_quant.graph.keywords import safe_keywords
from graph_quant.graph.module import with_own_state
from graph_quant.record import own_summary


def made_up_inputs(zeros: list[Tensor]) -> Iterator[list[Tensor]]:
    """First values that tell the inputs apart, then ones that fewer models refuse."""
    generator = torch.Generator().manual_seed(0)

    def varied(x: Tensor) -> Tensor:
        if x.is_floating_point():
            return x.clone().copy_(torch.randn(x.shape, generator=generator))
        # A vector may hold offsets, which torch does not check.
        return x.clone().copy_(torch.randint(2, x.shape, generator=generator)) if x.dim() > 1 else x

    yield [*map(varied, zeros)]
    yield [*map(torch.ones_like, zeros)]


@contextlib.contextmanager
def _keeping_state(module: fx.GraphModule, lowered: nn.Module) -> Iterator[None]:
    names = [name for name, x in origins(module).items() if x.is_state and hasattr(lowered, name)]
    try:
        yield
    finally:
        for name in names:
            getattr(lowered, name).copy_(getattr(module, name))


def check_lowered(module: fx.GraphModule, lowered: nn.Module, kind: str) -> None:
    """Only a captured graph has an example to check on. The state is left as it was."""
    example = own_summary(module).example
    if example is None:
        return
    args, kwargs = example_inputs(example)
    call, isolation = Call(module, args, safe_keywords(kwargs)), Isolation(module, shares=False)
    for tensors in made_up_inputs(call.tensors):
        expected = outcome(with_own_state(module), call, tensors, isolation)
        if expected.error:
            continue
        with _keeping_state(module, lowered), torch_script.jit_unoptimized():
            found = outcome(lowered, call, tensors, isolation)
        pairs = zip(
            (*expected.leaves, *expected.inputs), (*found.leaves, *found.inputs), strict=False
        )
        if (
            not found.error
            and len(found.leaves) == len(expected.leaves)
            and all(is_close(*x) for x in pairs)
        ):
            return
        what = f"fails ({first_line(found.error)})" if found.error else "gives other outputs"
        raise GraphQuantError(
            f"as {kind}, this module {what}, so nothing was saved; save it in another format, "
            "such as .safetensors"
        ) from found.error
