"""The native steps of ATen's element-wise ops. The kernels join them into chains."""

import functools
import math
from collections.abc import Callable

import torch
from torch.fx import Node

from graph_quant.graph.nodes import dtype_of
from graph_quant.passes._patterns import KERNEL_FLOATS, activation_name
from graph_quant.passes._translation import RULES, Operand, Rule, Translation, need
from graph_quant.program.program import Slot

_UNARY = "abs bitwise_not ceil cos erf exp expm1 floor log log1p neg round sign sin sqrt trunc"
_BINARY = (
    "bitwise_and bitwise_or bitwise_xor eq floor_divide fmod ge gt le lt maximum minimum mul ne "
    "remainder"
)
_OTHER_NAMES = {"__and__": "bitwise_and", "__or__": "bitwise_or", "__xor__": "bitwise_xor"}
_DIVISIONS = {None: "div", "floor": "floor_divide", "trunc": "trunc_divide"}


def _as_it_is(name: str, operand_count: int) -> Rule:
    def rule(t: Translation) -> Slot:
        need(len(t.given) == operand_count)
        return t.step(name, *map(t.term, t.given.values()))

    return rule


RULES.update({name: _as_it_is(name, 1) for name in _UNARY.split()})
RULES.update({name: _as_it_is(name, 2) for name in _BINARY.split()})
RULES.update({other: RULES[name] for other, name in _OTHER_NAMES.items()})
RULES["where"] = _as_it_is("where", 3)


def _scaled(t: Translation, x: Operand, factor: Operand) -> Operand:
    if not isinstance(factor, Node) and factor == 1:
        return t.term(x)
    need(dtype_of(x) == t.dtype and t.dtype in (torch.float32, torch.int64))
    return t.step("mul", x, factor)


@RULES.of("add")
def _add(t: Translation) -> Slot:
    return t.step("add", t.x, _scaled(t, t.given["other"], t.given["alpha"]))


@RULES.of("sub")
def _sub(t: Translation) -> Slot:
    return t.step("sub", t.x, _scaled(t, t.given["other"], t.given["alpha"]))


@RULES.of("rsub")
def _rsub(t: Translation) -> Slot:
    return t.step("sub", t.given["other"], _scaled(t, t.x, t.given["alpha"]))


@RULES.of("div true_divide")
def _div(t: Translation) -> Slot:
    mode = t.given.get("rounding_mode")
    # ATen rounds a 16-bit quotient before it rounds that to a whole number.
    need(mode is None or t.dtype not in (torch.float16, torch.bfloat16))
    return t.step(_DIVISIONS[mode], t.x, t.term(t.given["other"]))


@RULES.of("masked_fill")
def _masked_fill(t: Translation) -> Slot:
    value = t.given["value"]
    is_tensor = dtype_of(value) is not None
    value = t.step("to", value, t.dtype) if is_tensor else t.step("full", [], value, t.dtype)
    return t.step("where", t.given["mask"], value, t.x)


def _clamped(t: Translation, low: Operand, high: Operand) -> Operand:
    x = t.x if low is None else t.step("maximum", t.x, low)
    return x if high is None else t.step("minimum", x, high)


@RULES.of("clamp clamp_max clamp_min clip")
def _clamp(t: Translation) -> Operand:
    need(t.dtype == dtype_of(t.x))
    return _clamped(t, t.given.get("min"), t.given.get("max"))


@RULES.of("gelu hardsigmoid hardswish hardtanh leaky_relu relu relu6 sigmoid silu tanh")
def _activation(t: Translation) -> Operand:
    name = activation_name(t.node)
    if name and dtype_of(t.x) in (*KERNEL_FLOATS, None):
        return t.step("activate", t.x, name)
    if name == "relu":
        return _clamped(t, 0, None)
    need("min_val" in t.given and t.dtype.is_floating_point)
    return _clamped(t, t.given["min_val"], t.given["max_val"])


def _logical(name: str) -> Rule:
    return lambda t: t.step(name, *(t.step("to", x, torch.bool) for x in t.given.values()))


RULES.update({f"logical_{x}": _logical(f"bitwise_{x}") for x in ("and", "not", "or", "xor")})
RULES["isnan"] = lambda t: t.step("ne", t.x, t.x)


@RULES.of("isinf")
def _isinf(t: Translation) -> Slot:
    need(dtype_of(t.x) in (*KERNEL_FLOATS, torch.float64))
    return t.step("eq", t.step("abs", t.x), math.inf)


@RULES.of("_to_copy to type_as")
def _cast(t: Translation) -> Slot:
    need(t.given.get("memory_format") in (None, torch.preserve_format))
    cast = t.step("to", t.x, t.dtype)
    always_copies = t.given.get("copy") or t.node.target is torch.ops.aten._to_copy.default
    return t.step("clone", cast) if always_copies else cast


@RULES.of("clone lift_fresh_copy")
def _clone(t: Translation) -> Slot:
    layout = t.given.get("memory_format")
    if layout is torch.contiguous_format:
        return t.step("contiguous", t.step("clone", t.x))
    need(layout in (None, torch.preserve_format))
    return t.step("clone", t.x)


def _filler(t: Translation, name: str) -> Operand:
    return t.given.get("fill_value", t.given.get("s", int("ones" in name)))


def _full(name: str) -> Rule:
    def rule(t: Translation) -> Slot:
        need(t.given.get("memory_format") in (None, torch.preserve_format))
        if name.endswith("_like"):
            return t.step("full_like", t.x, _filler(t, name), t.dtype)
        return t.step("full", t.given.get("size", []), _filler(t, name), t.dtype)

    return rule


_FILLS = "full full_like new_full new_ones new_zeros ones ones_like scalar_tensor zeros zeros_like"
RULES.update({name: _full(name) for name in _FILLS.split()})


_Formula = Callable[[Translation, Slot], Slot]


def _in_32_bits_or_more(formula: _Formula, t: Translation) -> Slot:
    if t.dtype not in (torch.float16, torch.bfloat16):
        return formula(t, t.x if dtype_of(t.x) == t.dtype else t.step("to", t.x, t.dtype))
    return t.step("to", formula(t, t.step("to", t.x, torch.float32)), t.dtype)


def _formula(names: str) -> Callable[[_Formula], Rule]:
    """Returns a decorator that makes a function of several steps the rule of these ops."""
    return lambda formula: RULES.of(names)(functools.partial(_in_32_bits_or_more, formula))


@_formula("reciprocal")
def _reciprocal(t: Translation, x: Slot) -> Slot:
    return t.step("div", 1, x)


@_formula("rsqrt")
def _rsqrt(t: Translation, x: Slot) -> Slot:
    return t.step("div", 1, t.step("sqrt", x))


@_formula("log2")
def _log2(t: Translation, x: Slot) -> Slot:
    # In 64 bits, a power of two gives a whole number.
    exact = t.step("div", t.step("log", t.step("to", x, torch.float64)), math.log(2))
    need(t.dtype != torch.float64)
    return t.step("to", exact, torch.float32)


@_formula("square")
def _square(t: Translation, x: Slot) -> Slot:
    return t.step("mul", x, x)


def _power(t: Translation, x: Slot) -> Slot:
    exponent = t.given["exponent"]
    if exponent == 2 or (exponent == -2 and t.dtype.is_floating_point):
        square = t.step("mul", x, x)
        return square if exponent == 2 else t.step("div", 1, square)
    if exponent == 3:
        return t.step("mul", t.step("mul", x, x), x)
    # For float16, ATen takes the power, which differs from the root at minus infinity.
    if exponent in (0.5, -0.5) and t.dtype != torch.float16:
        root = t.step("sqrt", x)
        return root if exponent == 0.5 else t.step("div", 1, root)
    need(t.dtype.is_floating_point or exponent >= 0)
    return t.step("pow", x, exponent)


@RULES.of("pow")
def _pow(t: Translation) -> Operand:
    need(t.dtype != torch.bool)
    if type(t.given["exponent"]) in (int, float):
        return _in_32_bits_or_more(_power, t)
    return t.step("pow", t.term(t.x), t.term(t.given["exponent"]))


def _softplus_of(t: Translation, x: Slot, threshold: Operand) -> Slot:
    return t.step("where", t.step("gt", x, threshold), x, t.step("log1p", t.step("exp", x)))


@_formula("softplus")
def _softplus(t: Translation, x: Slot) -> Slot:
    need(t.given["beta"] == 1)
    return _softplus_of(t, x, t.given["threshold"])


@_formula("mish")
def _mish(t: Translation, x: Slot) -> Slot:
    need(t.dtype != torch.float64)
    return t.step("mul", x, t.step("activate", _softplus_of(t, x, 20), "tanh"))


@_formula("log_sigmoid")
def _log_sigmoid(t: Translation, x: Slot) -> Slot:
    tail = t.step("log1p", t.step("exp", t.step("neg", t.step("abs", x))))
    return t.step("sub", t.step("minimum", x, 0), tail)


@_formula("elu")
def _elu(t: Translation, x: Slot) -> Slot:
    need(t.given["scale"] == t.given["input_scale"] == 1)
    below = t.step("mul", t.step("expm1", x), t.given["alpha"])
    return t.step("where", t.step("gt", x, 0), x, below)


@_formula("selu")
def _selu(t: Translation, x: Slot) -> Slot:
    alpha, scale = 1.6732632423543772, 1.0507009873554805
    below = t.step("mul", t.step("expm1", x), alpha)
    return t.step("mul", t.step("where", t.step("gt", x, 0), x, below), scale)


@_formula("prelu")
def _prelu(t: Translation, x: Slot) -> Slot:
    rank = t.rank(t.x)
    slopes = t.step("reshape", t.given["weight"], [-1, *[1] * (rank - 2)] if rank else [])
    return t.step("where", t.step("gt", x, 0), x, t.step("mul", x, slopes))


@_formula("glu")
def _glu(t: Translation, x: Slot) -> Slot:
    need(t.dtype != torch.float64)
    axis = t.given["dim"] % t.rank(t.x)
    halves = t.step("unflatten", x, axis, [2, t.fixed_size(t.x, axis) // 2])
    values, gates = (t.step("select", halves, axis, half) for half in (0, 1))
    return t.step("mul", values, t.step("activate", gates, "sigmoid"))


@RULES.of("addcmul")
def _addcmul(t: Translation) -> Slot:
    need(all(dtype_of(x) == torch.float32 for x in t.node.all_input_nodes))
    first = _scaled(t, t.given["tensor1"], t.given["value"])
    return t.step("add", t.x, t.step("mul", first, t.given["tensor2"]))


@RULES.of("_native_batch_norm_legit_no_training batch_norm")
def _batch_norm(t: Translation) -> Operand:
    need(not t.given.get("training") and dtype_of(t.x) != torch.float64)
    terms = [t.given[name] for name in ("running_mean", "running_var", "weight", "bias")]
    y = t.step("batch_norm", t.x, terms, t.given["eps"], 1)
    return y if "training" in t.given else [y]
