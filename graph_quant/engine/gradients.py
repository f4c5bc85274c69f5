"""Fuses a call that has gradients on, for as long as no tensor in it wants one."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from graph_quant._support.calls import Args, Function, Kwargs
from graph_quant._support.compat import torch_dispatch, torch_trees
from graph_quant.eager.gradients import stayed_in_float
from graph_quant.eager.libraries import has_users_hooks
from graph_quant.engine.arguments import leaves_of
from graph_quant.engine.pending import has_gradient
from graph_quant.engine.recorder import Recorder, Result

NEEDS_GRADIENT = "calls that may need a gradient; use torch.no_grad()"


def _wants_gradient(x: object) -> bool:
    return isinstance(x, Tensor) and has_gradient(x) and not stayed_in_float(x)


def may_be_trained(model: nn.Module, arguments: object) -> bool:
    """Such a call is not recorded at all, so that the layers before the trained tensor get their
    gradients too."""
    given = torch_trees.tree_flatten(arguments)[0]
    return has_users_hooks(model) or any(map(_wants_gradient, (*given, *model.parameters())))


class _GradientWatch(TorchFunctionMode):
    """Finds a trained tensor that comes from elsewhere, such as a global."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(
        self, func: Function, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        func, kwargs, recorder = torch_dispatch.unpatched(func), kwargs or {}, self._recorder
        tensors = [x for x in leaves_of((args, kwargs)) if isinstance(x, Tensor)]
        trained = [x for x in tensors if has_gradient(x)] if recorder.ignores_gradients else []
        if not all(map(stayed_in_float, trained)):
            recorder.ignores_gradients = False
            if recorder.recording is not None:
                recorder.recording.run()
            recorder.plans.note(NEEDS_GRADIENT)
        elif trained and torch.is_grad_enabled():
            with torch.no_grad():
                result = func(*args, **kwargs)
            # A view of a parameter requires a gradient even so.
            is_view = type(result) is Tensor and result.requires_grad
            return result.detach() if is_view else result
        return func(*args, **kwargs)


def record_watching_gradients(recorder: Recorder, function: Callable[[], Result]) -> Result:
    if torch.is_grad_enabled():
        recorder.ignores_gradients = True
        recorder.modes.append(_GradientWatch(recorder))
    return recorder.call(function)
