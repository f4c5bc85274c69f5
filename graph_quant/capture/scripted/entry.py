"""Quantizes a ScriptModule: as a fused graph if that loses nothing, and else where it stands."""

import logging
from collections.abc import Callable

import torch
from torch import nn

from graph_quant._support.compat import torch_script, torch_trees
from graph_quant._support.copying import script_copy
from graph_quant._support.errors import GraphQuantError, first_line
from graph_quant._support.quiet import quietly
from graph_quant.capture.call import Arguments
from graph_quant.capture.floor import UnderFloor, check_floor
from graph_quant.capture.running import is_close
from graph_quant.capture.scripted.frozen import Frozen
from graph_quant.capture.scripted.interpreter import Interpreted
from graph_quant.capture.scripted.rewriting import quantize_in_script
from graph_quant.config import Config
from graph_quant.record import METADATA, log_surprises

_log = logging.getLogger("graph_quant")


def _outputs(module: nn.Module, call: Arguments) -> list[object]:
    args, kwargs = torch_trees.tree_clone(tuple(call))
    with torch.no_grad(), torch_script.jit_unoptimized():
        return torch_trees.tree_flatten(module(*args, **kwargs))[0]


def _interpreted(frozen: Frozen, call: Arguments, expected: list[object]) -> nn.Module:
    try:
        module = Interpreted(frozen).eval()
        found = _outputs(module, call)
    except Exception as error:
        raise GraphQuantError(first_line(error)) from error
    if len(found) != len(expected) or not all(map(is_close, expected, found)):
        raise GraphQuantError("its ops give other outputs when they are called from Python")
    return module


def _expected(source: torch.jit.ScriptModule, call: Arguments) -> list[object]:
    try:
        return _outputs(script_copy(source), call)
    except Exception as error:
        cause = str(error).strip().splitlines()[-1:]
        raise GraphQuantError(
            f"the model itself fails on the example inputs: {''.join(cause)}"
        ) from error


def quantize_script(
    source: torch.jit.ScriptModule,
    call: Arguments | None,
    config: Config,
    as_graph: Callable[[nn.Module], nn.Module],
    has_data: bool,
    floor_db: float | None,
) -> nn.Module:
    with quietly():
        frozen = Frozen(source)
    expected = call and _expected(source, call)
    if lost := frozen.beyond_one_graph:
        why = f"it has {lost}"
    elif call is None:
        why = "there is no example call"
    else:
        try:
            graph = as_graph(_interpreted(frozen, call, expected or []))
        except UnderFloor:
            raise
        except GraphQuantError as error:
            why = f"it cannot be captured ({str(error).partition('. ')[0]})"
        else:
            if frozen.helpers:
                _log.warning("The method(s) %s are now part of forward.", ", ".join(frozen.helpers))
            return graph
    if has_data:
        raise GraphQuantError(
            f"data cannot reach the layers of this ScriptModule, as {why}; leave data out"
        )
    with quietly():
        module, record = quantize_in_script(frozen, config)
    torch_script.add_script_attribute(module, METADATA, record.to_json())
    if call:
        found = _outputs(script_copy(module), call)
        check_floor(zip(expected or [], found, strict=False), call.tensors(), floor_db)
    _log.warning("This ScriptModule stays one, with its layers in int8 but not fused, as %s.", why)
    log_surprises(record, config)
    return module
