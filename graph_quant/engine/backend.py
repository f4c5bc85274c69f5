"""The back end of `torch.compile`, which setup.cfg registers as "graph_quant"."""

import logging
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, fx, nn
from torch.fx import Node

from graph_quant._support.compat import torch_dynamo
from graph_quant._support.errors import GraphQuantError, first_line
from graph_quant.config import Config, config_or_default
from graph_quant.eager.gradients import is_left_over
from graph_quant.engine.lifting import Unfit, lift
from graph_quant.engine.lowering import Lowering
from graph_quant.graph.nodes import arguments, is_op
from graph_quant.graph.writes import drop_unseen_writes, reaching_writes

_STORED = ("weight", "weight_scale", "weight_blocks", "rotation")
_log = logging.getLogger("graph_quant")


def _stored_weights(graph: fx.Graph) -> set[Node]:
    ours = (x for x in graph.nodes if is_op(x) and x.target.namespace == "graph_quant")
    return {x for node in ours for name, x in arguments(node).items() if name in _STORED and x}


class _Graph:
    """One of Dynamo's graphs. Models of one class share it, so it is lowered for each set of
    weights that it is called with, and keeps none of them alive."""

    def __init__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        backend: "Backend",
        returns_to_caller: bool,
    ) -> None:
        self._backend, self._had_grad = backend, torch.is_grad_enabled()
        if torch.is_autocast_enabled("cpu"):
            raise Unfit("autocast is on; load the model in bfloat16 instead")
        tensors = [x for x in inputs if isinstance(x, Tensor)]
        if not all(x.is_cpu and type(x) in (Tensor, nn.Parameter) for x in tensors):
            raise Unfit("an input is not a plain tensor on the CPU")
        trained = (x for x in (*tensors, *module.parameters()) if not is_left_over(x))
        if self._had_grad and any(x.requires_grad for x in trained):
            raise Unfit("an input or an adapter requires a gradient")
        with torch.no_grad():
            self._graph = lift(module, self._had_grad)
        self._module = self._graph.owning_module = module
        drop_unseen_writes(self._graph)
        stored, written = _stored_weights(self._graph), reaching_writes(self._graph)
        nodes = self._graph.find_nodes(op="placeholder")
        is_fixed = [
            (node in stored or isinstance(x, nn.Parameter)) and node not in written
            for node, x in zip(nodes, inputs, strict=True)
        ]
        self._fixed = [index for index, fixed in enumerate(is_fixed) if fixed]
        self._varying = [index for index, fixed in enumerate(is_fixed) if not fixed]
        self._fixed_nodes = [nodes[index] for index in self._fixed]
        self._returns_to_caller = returns_to_caller
        self._lowered: dict[Any, tuple[Any, Callable[..., Any]]] = {}
        self._function_for([inputs[index] for index in self._fixed])

    def _lower(self, given: list[Tensor]) -> Callable[..., Any]:
        constants = {node: x.data for node, x in zip(self._fixed_nodes, given, strict=True)}
        for node in self._graph.find_nodes(op="get_attr"):
            if isinstance(value := operator.attrgetter(node.target)(self._module), Tensor):
                constants[node] = value
        lowering = Lowering(
            self._backend.config, self._returns_to_caller, self._backend.grows_caches
        )
        with torch.no_grad():
            function: Any = lowering.lower(self._graph, self._module, constants)
        # While it lives, no other tensor can get these addresses.
        function.held = constants
        self._backend.note(*lowering.notes)
        return function

    def _function_for(self, given: list[Tensor]) -> Callable[..., Any]:
        addresses = tuple(map(Tensor.data_ptr, given))
        # The model that has these weights, for as long as it has the first.
        key = id(given[0]) if given else None
        if (known := self._lowered.get(key)) is None or known[0] != addresses:
            if known is None and given:
                weakref.finalize(given[0], self._lowered.pop, key, None)
            known = self._lowered[key] = addresses, self._lower(given)
        return known[1]

    def __call__(self, *inputs: Any) -> Any:
        function = self._function_for([inputs[index] for index in self._fixed])
        with torch.no_grad():
            return function(*[inputs[index] for index in self._varying])


class Backend:
    def __init__(self, config: Config, grows_caches: bool = False) -> None:
        self.config, self.grows_caches = config, grows_caches
        # What runs eagerly, and why.
        self.notes: dict[str, None] = {}

    def note(self, *notes: str) -> None:
        for note in notes:
            if note not in self.notes:
                _log.info("Runs eagerly: %s", note)
                self.notes[note] = None

    def __call__(
        self, module: fx.GraphModule, inputs: Sequence[Any], returns_to_caller: bool = False
    ) -> Callable[..., Any]:
        """`returns_to_caller` says that no more of the model's code reads the graph's outputs."""
        if reason := torch_dynamo.break_reason(module):
            self.note(f"the graph breaks at {reason}")
        try:
            return _Graph(module, inputs, self, returns_to_caller).__call__
        except GraphQuantError:
            raise
        except Exception as error:
            why = (
                str(error)
                if isinstance(error, Unfit)
                else f"of a fault in graph-quant: {first_line(error)}"
            )
            _log.warning("A graph of this model runs unfused, because %s.", why)
            _log.debug("It was raised here:", exc_info=True)
            self.note(f"a whole graph, because {why}")
            return module.forward


def _is_of_a_float_model(module: fx.GraphModule, inputs: Sequence[Any]) -> bool:
    """A piece of a quantized model has one of our ops, a left-over parameter or no weight."""
    parameters = [x for x in (*inputs, *module.parameters()) if isinstance(x, nn.Parameter)]
    has_our_ops = any(str(node.target).startswith("graph_quant.") for node in module.graph.nodes)
    is_quantized = has_our_ops or any(map(is_left_over, parameters))
    return not is_quantized and any(x.dim() > 1 for x in parameters)


def _refuse_float_model(*_: Any) -> NoReturn:
    raise GraphQuantError(
        'the back end "graph_quant" takes a quantized model, since it cannot know when a float '
        'weight changes; use torch.compile(gq.quantize_dynamic(model), backend="graph_quant")'
    )


def graph_quant(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    **_: Any,
) -> Callable[..., Any]:
    """Takes a result of `quantize_dynamic`. `options["config"]` is as in `compile`."""
    if unknown := set(options or ()) - {"config"}:
        raise GraphQuantError(
            f"the back end graph_quant takes only the option 'config', not {min(unknown)!r}"
        )
    if _is_of_a_float_model(module, inputs):
        # Raised from here, Dynamo would wrap it in its own error, or run the model in float.
        return _refuse_float_model
    _log.warning("graph-quant is compiling a graph of this model, which can take a minute.")
    return Backend(config_or_default((options or {}).get("config")))(module, inputs)
