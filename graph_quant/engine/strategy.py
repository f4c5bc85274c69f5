"""Chooses, before a compiled module's first call, how all its calls will run."""

import enum

from torch import nn

from graph_quant.config import Config
from graph_quant.eager.libraries import has_users_hooks, is_pretrained
from graph_quant.eager.matrices import LayerPart, Matrix
from graph_quant.engine.replay.model_guard import is_other_code

# A replay's checks take as long as the Python of about this many of torch's own modules.
LEAST_REPLAYED_MODULES = 16


class Strategy(enum.Enum):
    # Each call is fused, and is replayed if it can be.
    FUSE = enum.auto()
    # A call is recorded, and only ops that gain enough are fused. If none do, calls of that size
    # run uncompiled from then on, with the same bits.
    WEIGH = enum.auto()
    # The module's own code runs uncompiled, so that the libraries' models inside it replay.
    STEP_ASIDE = enum.auto()


def is_training(model: nn.Module) -> bool:
    """Whether any module is in training mode. A `Matrix` has no mode of its own."""
    return any(x.training for x in model.modules() if not isinstance(x, Matrix))


def _is_all_of_libraries(module: nn.Module) -> bool:
    forwards = {type(part).forward for part in module.modules()}
    return not any(map(is_other_code, forwards))


def strategy_for(module: nn.Module, config: Config) -> Strategy:
    if config.skip_padding:
        # It is part of the result, and needs the module's whole call.
        return Strategy.FUSE
    parts = [part for part in module.modules() if not isinstance(part, LayerPart)]
    pretrained = [part for part in parts if is_pretrained(part)]
    if _is_all_of_libraries(module):
        may_replay = not (is_training(module) or has_users_hooks(module))
        if pretrained or (may_replay and len(parts) >= LEAST_REPLAYED_MODULES):
            return Strategy.FUSE
    elif not config.asks_for_narrow_attention and any(map(_is_all_of_libraries, pretrained)):
        return Strategy.STEP_ASIDE
    # Narrow attention is part of the result too.
    return Strategy.FUSE if config.asks_for_narrow_attention else Strategy.WEIGH
