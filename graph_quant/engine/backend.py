"""The back end of `torch.compile`, which setup.cfg registers as "graph_quant"."""

import logging
import operator
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx import Node

from graph_quant._support import compat
from graph_quant._support.errors import GraphQuantError, first_line
from graph_quant._support.tensors import storage_of
from graph_quant.config import Config, config_or_default
from graph_quant.eager.gradients import is_left_over
from graph_quant.engine.floats import Quantizer
from graph_quant.engine.lifting import Unfit, lift
from graph_quant.engine.lowering import Lowering
from graph_quant.graph.nodes import arguments, is_op
from graph_quant.graph.writes import drop_unseen_writes, reaching_writes

_STORED = ("weight", "weight_scale", "weight_blocks", "rotation")
_MEMBER = re.compile(r"\._(?:modules|parameters|buffers)\['([^']+)'\]")
_log = logging.getLogger("graph_quant")


def _stored_weights(graph: fx.Graph) -> set[Node]:
    ours = (x for x in graph.nodes if is_op(x) and x.target.namespace == "graph_quant")
    return {x for node in ours for name, x in arguments(node).items() if name in _STORED and x}


class _Graph:
    """One of Dynamo's graphs. Models of one class share it, so it is lowered for each set of
    weights that it is called with, and keeps none of them alive."""

    def __init__(self, module: fx.GraphModule, inputs: Sequence[Any], backend: "Backend") -> None:
        self._backend, self._had_grad = backend, torch.is_grad_enabled()
        if torch.is_autocast_enabled("cpu"):
            raise Unfit("autocast is on; load the model in bfloat16 instead")
        if backend.quantizes and [*module.parameters()]:
            raise Unfit("Dynamo has made constants of its weights; turn install_free_tensors off")
        tensors = [x for x in inputs if isinstance(x, Tensor)]
        if not all(x.is_cpu and type(x) in (Tensor, nn.Parameter) for x in tensors):
            raise Unfit("an input is not a plain tensor on the CPU")
        if self._had_grad and any(
            x.requires_grad and not isinstance(x, nn.Parameter) for x in tensors
        ):
            raise Unfit("an input requires a gradient")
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
        sources = map(compat.source_text, module.graph.find_nodes(op="placeholder"))
        self._names = {
            x.name: ".".join(_MEMBER.findall(text)) or x.name
            for x, text in zip(nodes, sources, strict=True)
        }
        self._is_float = backend.quantizes and not stored and not any(map(is_left_over, tensors))
        self._lowered: dict[Any, tuple[Any, Callable[..., Any]]] = {}
        self._function_for([inputs[index] for index in self._fixed])

    def _lower(self, given: list[Tensor]) -> Callable[..., Any]:
        constants = {node: x.data for node, x in zip(self._fixed_nodes, given, strict=True)}
        for node in self._graph.find_nodes(op="get_attr"):
            if isinstance(value := operator.attrgetter(node.target)(self._module), Tensor):
                constants[node] = value
        config, versions = (
            self._backend.config,
            {storage_of(x): compat.version_of(x) for x in given},
        )
        quantizer = Quantizer(config, self._names, versions) if self._is_float else None
        lowering = Lowering(config, quantizer)
        with torch.no_grad():
            function: Any = lowering.lower(self._graph, self._module, constants)
        # While it lives, no other tensor can get these addresses.
        function.held = (constants, quantizer)
        self._backend.note(*lowering.notes)
        return function

    def _function_for(self, given: list[Tensor]) -> Callable[..., Any]:
        addresses = tuple(map(Tensor.data_ptr, given))
        state = addresses, [*map(compat.version_of, given)] if self._is_float else None
        # The model that has these weights, for as long as it has the first.
        key = id(given[0]) if given else None
        if (known := self._lowered.get(key)) is None or known[0] != state:
            if known is None and given:
                weakref.finalize(given[0], self._lowered.pop, key, None)
            known = self._lowered[key] = state, self._lower(given)
        return known[1]

    def __call__(self, *inputs: Any) -> Any:
        function = self._function_for([inputs[index] for index in self._fixed])
        with torch.no_grad():
            return function(*[inputs[index] for index in self._varying])


class Backend:
    def __init__(self, config: Config, quantizes: bool) -> None:
        self.config, self.quantizes = config, quantizes
        # What runs eagerly, and why.
        self.notes: dict[str, None] = {}

    def note(self, *notes: str) -> None:
        for note in notes:
            if note not in self.notes:
                _log.info("Runs eagerly: %s", note)
                self.notes[note] = None

    def __call__(
        self, module: fx.GraphModule, inputs: Sequence[Any], **_: Any
    ) -> Callable[..., Any]:
        if reason := compat.break_reason(module):
            self.note(f"the graph breaks at {reason}")
        try:
            return _Graph(module, inputs, self).__call__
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


def graph_quant(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    **_: Any,
) -> Callable[..., Any]:
    """`options={"config": Config(...)}` gives the settings."""
    if unknown := set(options or ()) - {"config"}:
        raise GraphQuantError(
            f"the back end graph_quant takes only the option 'config', not {min(unknown)!r}"
        )
    _log.warning("graph-quant is compiling a graph of this model, which can take a minute.")
    return Backend(config_or_default((options or {}).get("config")), quantizes=True)(module, inputs)
