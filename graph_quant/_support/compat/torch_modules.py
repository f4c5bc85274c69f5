"""The insides of `nn.Module` and of the stock layers."""

import functools
import traceback
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, fx, nn
from torch.nn.utils import prune

from graph_quant._support.compat.versions import PrivateNames

# A forward pre-hook, and the function that removes it.
_WeightHook = tuple[Callable[..., object], Callable[[], object]]
_HOOK_REMOVERS: dict[str, Callable[..., object]] = {
    "torch.nn.utils.weight_norm": nn.utils.remove_weight_norm,
    "torch.nn.utils.spectral_norm": nn.utils.remove_spectral_norm,
}
_BOOKKEEPING = frozenset(vars(nn.Module()))
_READ_BY_A_CALL = ("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")
_NOT_READ_BY_A_CALL = _BOOKKEEPING.difference(_READ_BY_A_CALL)
# A patch may have copied a stock method's name and module, but not its globals.
_STOCK_CONVOLUTIONS = tuple(
    method
    for kind in (nn.Conv1d, nn.Conv2d, *nn.Conv3d.__mro__)
    if getattr(method := vars(kind).get("_conv_forward"), "__globals__", None)
    is vars(nn.modules.conv)
)

replaying = PrivateNames("replays and the native loop")
# A number that changes whenever the dict does.
dict_version: Callable[[dict[Any, Any]], int] = replaying.bind(
    "torch._C:_dynamo.guards.dict_version"
)


def members(module: nn.Module) -> dict[str, nn.Module | Tensor | None]:
    """Returns the module's own parameters, buffers and children, even if None or repeated."""
    return {**module._parameters, **module._buffers, **module._modules}


def buffers(module: nn.Module) -> Iterable[Tensor | None]:
    """Returns the module's own buffers, in the order of their registration."""
    return module._buffers.values()


def has_part_in_training(model: nn.Module) -> bool:
    """Whether any module is in training mode, in a tenth of the time that `modules()` takes."""
    parts: list[nn.Module | None] = [model]
    for part in parts:
        if part is not None:
            if part.training:
                return True
            parts += part._modules.values()
    return False


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """Returns the parameters' dict itself, so that a write goes around `__setattr__`."""
    return module._parameters


def tensor_holders(module: nn.Module) -> list[dict[str, Any]]:
    """Returns the dicts of the module's own parameters, buffers and plain attributes."""
    return [module._parameters, module._buffers, vars(module)]


def all_tensor_holders(model: nn.Module) -> list[dict[str, Any]]:
    return [holder for module in model.modules() for holder in tensor_holders(module)]


def is_bookkeeping(module: nn.Module, key: str) -> bool:
    """Whether the attribute is torch's own, and no part of the model's state."""
    is_graphs = isinstance(module, fx.GraphModule) and key in ("_graph", "meta")
    return key in _BOOKKEEPING or key.startswith("_flat_weight") or is_graphs


def unread_members(module: nn.Module) -> list[object]:
    """Returns torch's own dicts and sets on the module that inference never reads.

    Those with details of hooks count too, as they change only with the hooks.
    """
    members = map(vars(module).get, _NOT_READ_BY_A_CALL)
    return [x for x in members if isinstance(x, dict | set)]


def weight_hooks(module: nn.Module) -> list[_WeightHook]:
    """Returns the pre-hooks of the older weight_norm, spectral_norm and prune, with removers."""
    found: list[_WeightHook] = []
    hook: Any
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, prune.BasePruningMethod):
            found.append((hook, functools.partial(prune.remove, module, hook._tensor_name)))
        elif remove := _HOOK_REMOVERS.get(type(hook).__module__):
            found.append((hook, functools.partial(remove, module, hook.name)))
    return found


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def forward_hooks(module: nn.Module) -> list[Callable[..., object]]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def remove_forward_hooks(module: nn.Module) -> None:
    module._forward_pre_hooks.clear()
    module._forward_hooks.clear()


def global_forward_hooks() -> list[dict[int, Callable[..., object]]]:
    shared = nn.modules.module
    return [shared._global_forward_hooks, shared._global_forward_pre_hooks]


def is_called_by_another(module: nn.Module) -> bool:
    """Whether this thread is inside the call of a module other than this one."""
    code = nn.Module._call_impl.__code__
    calls = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code is code)
    return any(frame.f_locals["self"] is not module for frame in calls)


def load_is_strict() -> bool:
    """Whether the running `load_state_dict` is strict. Its hooks are always told True."""
    code = nn.Module.load_state_dict.__code__
    calls = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code is code)
    return next((bool(frame.f_locals["strict"]) for frame in calls), False)


def load_assigns(metadata: dict[str, object]) -> bool:
    """Whether `load_state_dict` has `assign=True`, from the metadata that its hooks get."""
    return bool(metadata.get("assign_to_params_buffers"))


def rewrites_states(model: nn.Module, ours: object) -> bool:
    """Whether the model's own code may add, drop or rename keys while a state loads."""

    def does(module: nn.Module) -> bool:
        hooks = [getattr(hook, "hook", hook) for hook in module._load_state_dict_pre_hooks.values()]
        home = type(module)._load_from_state_dict.__module__
        return (
            any(hook is not ours for hook in hooks)
            or bool(module._load_state_dict_post_hooks)
            or not home.startswith(("torch.", "graph_quant."))
        )

    return any(map(does, model.modules()))


def add_load_hook(module: nn.Module, hook: Callable[..., None]) -> None:
    """Registers a pre-hook of `load_state_dict`, even on a ScriptModule, which refuses to."""
    nn.Module._register_load_state_dict_pre_hook(module, hook, with_module=True)


def overrides_convolution(layer: nn.Module) -> bool:
    """Whether a subclass or a patch has replaced the method that the stock `forward` calls."""
    method = getattr(type(layer), "_conv_forward", None)
    is_stock = method is None or method in _STOCK_CONVOLUTIONS
    return not is_stock or "_conv_forward" in layer.__dict__


def mode_padding(layer: nn.Module) -> list[int] | None:
    """Returns what the stock `forward` gives to `pad`, in a padding mode other than zeros."""
    padding = getattr(layer, "_reversed_padding_repeated_twice", None)
    return None if padding is None else list(padding)


def stock_convolution_forward(layer: Any, x: Tensor) -> Tensor:
    result: Tensor = layer._conv_forward(x, layer.weight, layer.bias)
    return result


def forget_flat_weights(layer: nn.Module) -> None:
    """Empties the lists in which a recurrent layer also keeps its parameters."""
    if isinstance(layer, nn.RNNBase):
        lists = ("_flat_weights", "_flat_weights_names", "_flat_weight_refs", "_all_weights")
        vars(layer).update({name: [] for name in lists})


def remember_flat_weights(layer: nn.Module, names: list[list[str]]) -> None:
    """Undoes `forget_flat_weights`, given the parameters' names in each direction."""
    if isinstance(layer, nn.RNNBase):
        layer._all_weights = names
        layer._flat_weights_names = [name for direction in names for name in direction]
        layer._init_flat_weights()


def refresh_flat_weights(layer: nn.Module) -> None:
    if isinstance(layer, nn.RNNBase):
        layer._init_flat_weights()


def direction_suffixes(layer: nn.Module) -> list[str]:
    """Returns the ends of the parameters' names, one for each direction. A cell has one."""
    if not isinstance(layer, nn.RNNBase):
        return [""]
    ways = ("", "_reverse") if layer.bidirectional else ("",)
    return [f"_l{index}{way}" for index in range(layer.num_layers) for way in ways]


def recurrent_parameter_names(layer: nn.Module) -> list[list[str]]:
    """Returns the parameters' names for each direction, in torch's order."""
    biases = ("bias_ih", "bias_hh") if layer.bias else ()
    kinds = ("weight_ih", "weight_hh", *biases)
    return [[kind + suffix for kind in kinds] for suffix in direction_suffixes(layer)]
