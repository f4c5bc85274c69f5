"""Makes a pass work by itself on a user's graph."""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Concatenate, ParamSpec

from torch.fx import GraphModule

from graph_quant._support.errors import GraphQuantError
from graph_quant._support.hooks import Hook
from graph_quant.config import Config, config_or_default
from graph_quant.graph.editing import find
from graph_quant.ops import ops
from graph_quant.passes.pipeline import keep_raw_features_in_float
from graph_quant.record import own_summary

# The names of the passes that the user has run. Copies and pickles keep it.
HISTORY = "graph_quant_passes"
Options = ParamSpec("Options")
# Surrounds each pass, and leaves the graph with the source model's `state_dict` keys.
finishing: Hook[[GraphModule], AbstractContextManager[None]] = Hook()
# Puts in a graph's place, in the same object, its capture on these arguments.
capturing: Hook[[GraphModule, object], None] = Hook()


def has_run(name: str, module: GraphModule) -> bool:
    """Whether the user has run the pass of that name on the graph."""
    return name in vars(module).get(HISTORY, ())


def _is_missing(needed: Callable[..., GraphModule], module: GraphModule) -> bool:
    """Whether a pass has yet to run. A second run would undo a `skip`, or add duplicate nodes."""
    is_past_it = own_summary(module).config is not None or find(module, ops.quantize.default)
    return not is_past_it and not has_run(needed.__name__, module)


def public_pass(
    bare: Callable[Concatenate[GraphModule, Options], GraphModule],
    needs: Callable[..., GraphModule] | None = None,
    *,
    picks_layers: bool = False,
) -> Callable[Concatenate[GraphModule, Options], GraphModule]:
    """Wraps a pass for users.

    The pass that it `needs` runs first, unless it has run already. `picks_layers` says that it
    decides which of the graph's products are quantized.
    """

    @functools.wraps(bare)
    def run(module: GraphModule, /, *args: Options.args, **kwargs: Options.kwargs) -> GraphModule:
        if not isinstance(module, GraphModule):
            raise GraphQuantError(
                f"a pass takes a torch.fx.GraphModule, not {type(module).__name__}; "
                "trace or export the model first, or call graph_quant.quantize"
            )
        given = inspect.signature(bare).bind(module, *args, **kwargs).arguments
        if needs and _is_missing(needs, module):
            needs(module, given.get("config"))
        with finishing(module):
            if picks_layers:
                keep_raw_features_in_float(module, config_or_default(given.get("config")))
            bare(module, *args, **kwargs)
            vars(module)[HISTORY] = (*vars(module).get(HISTORY, ()), bare.__name__)
        return module

    return run


def with_example_inputs(
    public: Callable[[GraphModule, Config | None], GraphModule],
) -> Callable[..., GraphModule]:
    """Lets the first pass take the arguments of one call, from which the graph gets its shapes."""

    @functools.wraps(public, assigned=("__module__", "__name__", "__qualname__", "__doc__"))
    def run(
        module: GraphModule, /, config: Config | None = None, example_inputs: object = None
    ) -> GraphModule:
        if example_inputs is not None and isinstance(module, GraphModule):
            if has_run(public.__name__, module):
                raise GraphQuantError(
                    f"{public.__name__} has run on this graph; pass example_inputs the first time"
                )
            capturing(module, example_inputs)
        return public(module, config)

    del run.__wrapped__
    return run
