"""Parameter names that are safe in generated source. The model's own still work in a call."""

import keyword
import re
from collections.abc import Iterable, Mapping

from torch import nn

from graph_quant._support.calls import Args, Kwargs

_PREFIX = "gq_arg_"
# What FX's source, ours, or the source that TorchScript saves uses a name for.
_TAKEN = frozenset(
    """
    torch Tensor NoneType Any Dict List Optional Tuple RuntimeError math operator inf nan device
    self abs bool float getattr int isinstance len max min round slice str sum warnings pytree
    fx_pytree CONSTANTS annotate attribute aten awaitable fork infj nanj ops prim unchecked_cast
    uninitialized
    """.split()
)


def safe_name(name: str) -> str:
    is_plain = re.fullmatch(r"(?!_[\d_]|gq_|graph_quant)[A-Za-z_]\w*", name, re.ASCII)
    if name.startswith(_PREFIX) and name.isascii() and name.isidentifier():
        return name
    if is_plain and name not in _TAKEN and not keyword.iskeyword(name):
        return name
    return _PREFIX + name.encode(errors="surrogatepass").hex()


def safe_keywords(kwargs: Mapping[str, object]) -> dict[str, object]:
    return {safe_name(name): value for name, value in kwargs.items()}


def _rename(_: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    return args, safe_keywords(kwargs)


def accept_keywords(module: nn.Module, parameters: Iterable[object]) -> None:
    if any(str(name).startswith(_PREFIX) for name in parameters):
        nn.Module.register_forward_pre_hook(module, _rename, prepend=True, with_kwargs=True)
