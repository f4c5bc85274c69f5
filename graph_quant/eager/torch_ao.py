"""Reads the states and the modules that torch.ao's dynamic quantization has made.

It does not import torch.ao, which is on its way out of torch.
"""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from graph_quant import formats
from graph_quant._support.errors import GraphQuantError
from graph_quant._support.quiet import quietly
from graph_quant.config import HALF, Scheme
from graph_quant.quant.state import StateReader, Stored, entries_of, refusal
from graph_quant.quant.weight import Form, QuantizedWeight

# It holds any 8-bit codes with any zero point, so none has to be rounded again.
_SCHEME = Scheme("uint8")
_LINEAR = "_packed_params._packed_params"
_TABLE = "_packed_params._packed_weight"
_KEY = re.compile(
    rf"(?P<layer>(.*\.)?)"
    rf"(?P<part>{_LINEAR}|{_TABLE}|_packed_weight_(ih|hh)|_all_weight_values\.(?P<index>\d+)\.param)"
)
_RECURRENT_SETTINGS = (
    "input_size",
    "hidden_size",
    "num_layers",
    "bias",
    "batch_first",
    "dropout",
    "bidirectional",
)


def _as_stored(weight: Tensor) -> QuantizedWeight:
    """Returns a product's weight with the same values. A float one is torch.ao's float16."""
    if not weight.is_quantized:
        return QuantizedWeight.of(weight, HALF)
    rows, width = weight.shape
    if weight.qscheme() == torch.per_tensor_affine:
        scale = torch.full((rows,), weight.q_scale())
        zero_point = torch.full((rows,), weight.q_zero_point())
    else:
        scale, zero_point = weight.q_per_channel_scales(), weight.q_per_channel_zero_points()
    qparams = scale.float()[:, None], zero_point.int()[:, None]
    codes = _SCHEME.grouping.as_codes(weight.int_repr(), *qparams, bits=8)
    return QuantizedWeight(Form(_SCHEME, rows, width, torch.float32), *formats.UINT8.pack(codes))


def _product(packed: Any, suffix: str) -> dict[str, Stored | None]:
    """Returns the weight and the bias in one of torch.ao's packed objects, by their names."""
    weight, bias = packed.__getstate__()[0][:2]
    return {f"weight_{suffix}": _as_stored(weight), f"bias_{suffix}": bias}


def _direction(packed: Any, suffix: str) -> dict[str, Stored | None]:
    """Returns the parameters of one direction of a recurrent layer."""
    of_input, of_hidden = packed.__getstate__()[0][4]
    return _product(of_input, f"ih_{suffix}") | _product(of_hidden, f"hh_{suffix}")


def _check_owns_its_scales(key: str, table: Tensor) -> None:
    """Refuses a table whose scales lie in its layer's memory, which may have been freed since.

    Only its codes then have memory of their own. In a table from a file, neither part is resizable.
    """
    scales = table.q_per_channel_scales()
    if table.untyped_storage().resizable() and not scales.untyped_storage().resizable():
        raise refusal(
            key,
            "torch keeps its scales in the layer that gave this state, and may have freed them; "
            "pass that model to quantize_dynamic, or the state through torch.save and torch.load",
        )


def _parameters(found: re.Match[str], packed: Any, own_keys: set[str]) -> dict[str, Stored | None]:
    """Returns the float layer's parameters that one of torch.ao's keys stands for."""
    part = found["part"]
    if part == _LINEAR:
        weight, bias = packed
        return {"weight": _as_stored(weight), "bias": bias}
    if part == _TABLE:
        # Its zero points are fractions, which no format of ours holds.
        return {"weight": packed.dequantize()}
    if found["index"] is None:
        return _product(packed, part.removeprefix("_packed_weight_"))
    is_bidirectional = f"{found['layer']}weight_ih_l0_reverse" in own_keys
    depth, is_reverse = divmod(int(found["index"]), 2 if is_bidirectional else 1)
    return _direction(packed, f"l{depth}_reverse" if is_reverse else f"l{depth}")


def migrate(
    state: dict[str, Any], prefix: str, module: nn.Module, *, source_is_alive: bool = False
) -> None:
    """Gives the layers in a state that torch.ao has saved our keys, with the same values."""
    matches = [found for key in state if key.startswith(prefix) and (found := _KEY.fullmatch(key))]
    own_keys = {prefix + key for key in module.state_dict()} if matches else set()
    for found in matches:
        layer = found["layer"]
        try:
            if found["part"] == _TABLE and not source_is_alive:
                _check_owns_its_scales(found[0], state[found[0]])
            with quietly():
                parameters = _parameters(found, state.pop(found[0]), own_keys)
        except (AttributeError, IndexError, TypeError, ValueError) as error:
            raise refusal(found[0], "it is not what torch.ao's dynamic layers save") from error
        for name, value in parameters.items():
            if value is not None:
                state.update(entries_of(layer + name, value))
        state.pop(f"{layer}_packed_params.dtype", None)
        if found["part"] == _LINEAR:
            # A dynamic linear saves its output's qparams and never uses them. A static one does.
            qparams = float(state.pop(f"{layer}scale", 1)), int(state.pop(f"{layer}zero_point", 0))
            if qparams != (1, 0):
                raise refusal(found[0], "it is statically quantized; use graph_quant.calibrate")


def _is_from_torch_ao(module: nn.Module) -> bool:
    return type(module).__module__.startswith(
        ("torch.ao.nn.quantized", "torch.ao.nn.intrinsic.quantized")
    )


def has_its_layers(model: nn.Module) -> bool:
    return any(map(_is_from_torch_ao, model.modules()))


def _float_layer(name: str, layer: Any) -> nn.Module:
    """Returns an untrained float layer that is built like one of torch.ao's."""
    kind, home = type(layer).__name__, type(layer).__module__
    if kind == "Embedding":
        return nn.Embedding(layer.num_embeddings, layer.embedding_dim)
    if kind == "EmbeddingBag":
        settings = {"mode": layer.mode, "include_last_offset": layer.include_last_offset}
        return nn.EmbeddingBag(layer.num_embeddings, layer.embedding_dim, **settings)
    if ".dynamic." in home and kind == "Linear":
        return nn.Linear(layer.in_features, layer.out_features, bias=layer.bias() is not None)
    if ".dynamic." in home and kind in ("LSTM", "GRU", "LSTMCell", "GRUCell", "RNNCell"):
        names = [x for x in (*_RECURRENT_SETTINGS, "nonlinearity") if x in vars(layer)]
        built: nn.Module = getattr(nn, kind)(**{x: getattr(layer, x) for x in names})
        return built
    raise GraphQuantError(
        f"{name or 'the model'} is torch.ao's {kind}, which is not one of its dynamic linear, "
        "recurrent or embedding layers; quantize the float model instead"
    )


def _float_twin(name: str, layer: nn.Module) -> tuple[nn.Module, dict[str, Tensor]]:
    """Returns a float layer with the values of one of torch.ao's, and its state with our keys."""
    with torch.random.fork_rng(devices=[]):
        twin = _float_layer(name, layer).eval()
    state = layer.state_dict()
    migrate(state, "", twin, source_is_alive=True)
    entries = StateReader(state)
    values = {key: entries.get(key) for key in twin.state_dict()}
    twin.load_state_dict(
        {key: x.dequantize() if isinstance(x, QuantizedWeight) else x for key, x in values.items()}
    )
    return twin, state


@contextlib.contextmanager
def as_float_layers(model: nn.Module) -> Iterator[dict[str, Any]]:
    """Puts float layers in the places of torch.ao's, and yields the state that those had.

    After an error, the model has torch.ao's layers again.
    """
    layers: dict[str, nn.Module] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        is_inside_one = name.startswith(tuple(f"{outer}." for outer in layers))
        if _is_from_torch_ao(module) and not is_inside_one:
            layers[name] = module
    if "" in layers:
        raise GraphQuantError("the model is itself a layer of torch.ao; put it in an nn.Sequential")
    twins: dict[nn.Module, nn.Module] = {}
    state: dict[str, Tensor] = {}
    for name, layer in layers.items():
        twin, own_state = _float_twin(name, layer)
        twins.setdefault(layer, twin)
        state |= {f"{name}.{key}": value for key, value in own_state.items()}
    try:
        for name, layer in layers.items():
            model.set_submodule(name, twins[layer])
        yield state
    except BaseException:
        for name, layer in layers.items():
            model.set_submodule(name, layer)
        raise
