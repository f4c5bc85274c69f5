"""The migration of the states and pickles that `quantize_dynamic` gave in format 1."""

from torch import Tensor, nn

from graph_quant._support.compat import torch_modules
from graph_quant.config import Scheme
from graph_quant.quant.format1 import infer_scheme, read_weight
from graph_quant.quant.state import encode_form, entries_of, refusal
from graph_quant.quant.weight import Form, QuantizedWeight, join

_ATTENTION = {f"{x}_proj_weight": [f"{x}_matrix"] for x in "qkv"}
_ATTENTION["in_proj_weight"] = [f"{x}_matrix" for x in "qkv"]


def _old_names(layer: nn.Module) -> dict[str, list[str]]:
    """Maps each of the float layer's parameters to the modules or parameters that held it."""
    if isinstance(layer, nn.RNNBase | nn.RNNCellBase):
        return {
            name: [f"directions.{index}.{'_'.join(name.split('_')[:2])}"]
            for index, names in enumerate(torch_modules.recurrent_parameter_names(layer))
            for name in names
        }
    return _ATTENTION if isinstance(layer, nn.MultiheadAttention) else {"weight": ["matrix"]}


def _take_weight(state: dict[str, Tensor], key: str, built: Form) -> QuantizedWeight:
    if f"{key}.values" in state:
        return read_weight(key, [state.pop(f"{key}.values"), None, None], built)
    if f"{key}.codes" not in state or f"{key}.scale" not in state:
        raise refusal(key, "the state lacks its codes or its scale")
    parts = [state.pop(f"{key}.{part}", None) for part in ("codes", "scale", "blocks")]
    return read_weight(key, parts, built)


def migrate(
    state: dict[str, Tensor], prefix: str, layer: nn.Module, built: dict[str, Form]
) -> None:
    """Rewrites one layer's keys in the state. `built` has the current form of each weight."""
    for name, old_names in _old_names(layer).items():
        keys = [prefix + old for old in old_names]
        # The other name of a tied weight has the tensors.
        state.pop(f"{keys[0]}.tied", None)
        if name.startswith("bias") and keys[0] in state:
            state[prefix + name] = state.pop(keys[0])
        elif name in built and any(f"{keys[0]}.{x}" in state for x in ("codes", "scale", "values")):
            parts = [_take_weight(state, key, built[name]) for key in keys]
            weight = join(parts) if len(parts) > 1 else parts[0]
            state.update(entries_of(prefix + name, weight))


def _activations_of(matrix: nn.Module) -> Scheme:
    size = vars(matrix).get("group_size", Scheme.group_size)
    if size > 0:
        return Scheme(group_size=size)
    return Scheme(activations="token" if size else "tensor")


def migrate_matrix(matrix: nn.Module) -> None:
    """Gives an unpickled matrix of format 1 the attributes that it lacks."""
    members = vars(matrix)
    if "form_numbers" in members:
        return
    like = matrix.get_buffer("like")
    del matrix.like
    matrix.like = nn.Parameter(like, requires_grad=False)
    codes, scale, blocks = [*matrix.buffers(), None, None][:3]
    matrix.register_buffer("rotation", None)
    assert codes is not None
    rows, width = members["out_features"], members["in_features"]
    scheme = infer_scheme(codes, scale, blocks, width, _activations_of(matrix))
    members["form_numbers"] = encode_form(Form(scheme, rows, width, like.dtype))
    # Nothing tells which parameters were left in float, so every output would need `detach`.
    members["passes_gradients"] = False
