"""Lowers ATen ops on one token's tensors to steps over rows."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from graph_quant._support.calls import leaves_of, map_leaves
from graph_quant._support.compat import torch_ops
from graph_quant.decoding.histories import AGE
from graph_quant.decoding.refusal import Refusal, refuse_unless
from graph_quant.decoding.rows import Arithmetic, Fixed, Rows
from graph_quant.ops.geometry import Window
from graph_quant.ops.output_stage import leaky_relu_name

# An op's arguments, by name.
Given = dict[str, Any]
_MOVES = ("cat", "flip", "repeat", "roll", "stack")
_ACTIVATIONS = ("gelu", "hardsigmoid", "hardswish", "leaky_relu", "relu", "sigmoid", "silu", "tanh")
# The program needs a float32 copy of such a matrix, and each request compares the original.
_MOST_COPIED_WEIGHTS = 2**21
_POWERS = {0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}


def _is_small_integer(x: Tensor) -> bool:
    """Whether it is like a position or a count, which float32 holds exactly."""
    return x.dtype in (torch.int32, torch.int64) and int(x.abs().max()) < 2**20


class AtenOps:
    """A table of rules. Each returns the columns of an op's results, or None if it cannot."""

    def __init__(self, rows: Rows) -> None:
        self._rows, self._columns, self._math = rows, rows.columns, Arithmetic(rows)
        rules: dict[str, Callable[[str, Given, Tensor], Tensor | list[Tensor] | None]] = {
            "_softmax": self._softmax,
            "add sub rsub mul div maximum minimum": self._binary,
            "amax mean sum": self._reduction,
            "_to_copy clone copy": self._copy,
            "clamp clamp_max clamp_min hardtanh": self._clamp,
            "convolution": self._convolution,
            "cumsum": self._cumulative_sum,
            "eq ne": self._comparison,
            "empty_like new_empty new_zeros zeros_like": self._zeros,
            "gather": self._gather,
            "index": self._index,
            "index_select": self._index_select,
            "masked_fill": self._masked_fill,
            "addmm bmm mm": self._product,
            "native_layer_norm": self._layer_norm,
            "bitwise_not logical_not neg pow": self._unary,
            "scatter": self._scatter,
            "topk": self._top_k,
            " ".join(_ACTIVATIONS): self._activation,
            "exp log reciprocal rsqrt softplus sqrt": self._function,
        }
        self._rules = {name: rule for names, rule in rules.items() for name in names.split()}

    def lower(self, op: torch_ops.OpOverload, given: Given, result: Tensor) -> list[Tensor]:
        """Returns the columns of an op's results, of which `result` is the first.

        An op that works in place counts as its functional twin.
        """
        name = torch_ops.overload_packet_name(op)[1].removesuffix("_")
        if name in _MOVES:
            return self._move(op, given)
        found = self._rules[name](name, given, result) if name in self._rules else None
        if found is None:
            raise Refusal(f"it has no native step for {name}")
        return found if isinstance(found, list) else [found]

    def _move(self, op: torch_ops.OpOverload, given: Given) -> list[Tensor]:
        as_columns = map_leaves(lambda x: self._columns(x) if isinstance(x, Tensor) else x, given)
        positional, keywords = torch_ops.split_arguments(op, as_columns)
        return [*leaves_of([op(*positional, **keywords)])]

    def _copy(self, name: str, given: Given, result: Tensor) -> Tensor | None:
        """Lowers a copy or a cast. Every value is held in float32, so most casts do nothing."""
        source = given["src" if name == "copy" else "self"]
        columns = self._columns(source).expand(result.shape)
        if result.dtype == torch.bool and source.dtype != torch.bool:
            return self._math.is_zero(self._math.is_zero(columns))
        return columns if result.is_floating_point() or not source.is_floating_point() else None

    def _zeros(self, name: str, given: Given, result: Tensor) -> Tensor:
        one_column = self._columns(given["self"]).flatten()[:1] % AGE
        return self._math.fill(one_column, None, 0)[0].expand(result.shape)

    def _activation(self, name: str, given: Given, result: Tensor) -> Tensor:
        if name == "gelu" and given["approximate"] == "tanh":
            name = "gelu_tanh"
        if name == "leaky_relu":
            name = leaky_relu_name(given["negative_slope"])
        return self._math.unary("activate", self._columns(given["self"]), name)

    def _function(self, name: str, given: Given, result: Tensor) -> Tensor | None:
        x = self._columns(given["self"])
        if name == "softplus":
            is_usual = (given["beta"], given["threshold"]) == (1, 20)
            return self._math.softplus(x) if is_usual else None
        if name in ("reciprocal", "rsqrt"):
            return self._math.reciprocal(self._math.unary("sqrt", x) if name == "rsqrt" else x)
        return self._math.unary(name, x)

    def _unary(self, name: str, given: Given, result: Tensor) -> Tensor | None:
        exponent = given.get("exponent")
        if name == "pow" and not isinstance(exponent, int | float):
            return None
        x = self._columns(given["self"])
        if name == "neg":
            return self._math.binary("mul", x, -1.0)
        if name != "pow":
            return self._math.is_zero(x) if result.dtype == torch.bool else None
        if exponent in _POWERS:
            return self._function(_POWERS[exponent], given, result)
        return self._math.binary("mul", x, x) if exponent == 2 else None

    def _binary(self, name: str, given: Given, result: Tensor) -> Tensor | None:
        is_plain = given.get("alpha", 1) == 1 and not given.get("rounding_mode")
        left, right = map(self._math.term, (given["self"], given["other"]))
        is_exact = result.is_floating_point() or _is_small_integer(result)
        if isinstance(left, float) or not (is_plain and is_exact):
            return None
        if name == "rsub":
            return self._math.binary("mul", self._math.binary("sub", left, right), -1.0)
        return self._math.binary(name, left, right)

    def _comparison(self, name: str, given: Given, result: Tensor) -> Tensor | None:
        if not (type(given["other"]) is int and self._rows.is_token(given["self"])):
            return None
        return self._math.compare_token(name, given["other"], result.shape)

    def _cumulative_sum(self, name: str, given: Given, result: Tensor) -> Tensor | None:
        return self._columns(given["self"]) if result.numel() == 1 else None

    def _index_select(self, name: str, given: Given, result: Tensor) -> Tensor | None:
        table = given["self"]
        if not (self._rows.is_constant(table) and table.dim() == 2 and given["dim"] == 0):
            return None
        return self._math.rows_of(table, self._columns(given["index"])).reshape(result.shape)

    def _clamp(self, name: str, given: Given, result: Tensor) -> Tensor:
        x = self._columns(given["self"])
        for step, bound in (("maximum", "min"), ("minimum", "max")):
            limit = given.get(bound, given.get(f"{bound}_val"))
            x = x if limit is None else self._math.binary(step, x, self._math.term(limit))
        return x

    def _masked_fill(self, name: str, given: Given, result: Tensor) -> Tensor | None:
        if isinstance(given["value"], Tensor):
            return None
        x, mask = map(self._columns, (given["self"], given["mask"]))
        return self._math.fill(x.expand(result.shape), mask, given["value"])

    def _reduction(self, name: str, given: Given, result: Tensor) -> Tensor:
        x = self._columns(given["self"])
        count = x.numel() // result.numel()
        for axis in given.get("dim") or range(x.dim()):
            x = self._math.reduce("amax" if name == "amax" else "sum", x, axis)
        x = self._math.binary("div", x, float(count)) if name == "mean" else x
        return x.reshape(result.shape)

    def _softmax(self, name: str, given: Given, result: Tensor) -> Tensor:
        x, axis = self._columns(given["self"]), given["dim"]
        shifted = self._math.binary("sub", x, self._math.reduce("amax", x, axis))
        powers = self._math.unary("exp", shifted)
        return self._math.binary("div", powers, self._math.reduce("sum", powers, axis))

    def _top_k(self, name: str, given: Given, result: Tensor) -> list[Tensor] | None:
        x = self._columns(given["self"]).movedim(given["dim"], -1)
        if not given["largest"]:
            return None
        indices = self._math.top_indices(x, given["k"])
        return [y.movedim(-1, given["dim"]) for y in (self._math.pick(x, indices), indices)]

    def _along_an_axis(self, given: Given) -> tuple[Tensor, Tensor]:
        """Returns the columns of the values and of the indices, with the indexed axis last."""
        x, indices = (self._columns(given[y]).movedim(given["dim"], -1) for y in ("self", "index"))
        refuse_unless(x.shape[:-1] == indices.shape[:-1], "it indexes a part of a tensor")
        return x, indices

    def _gather(self, name: str, given: Given, result: Tensor) -> Tensor:
        return self._math.pick(*self._along_an_axis(given)).movedim(-1, given["dim"])

    def _scatter(self, name: str, given: Given, result: Tensor) -> Tensor | None:
        if "value" not in given or "reduce" in given:
            return None
        x, indices = self._along_an_axis(given)
        filled = self._math.fill(x, self._math.mark(indices, x.shape[-1]), given["value"])
        return filled.movedim(-1, given["dim"])

    def _index(self, name: str, given: Given, result: Tensor) -> Tensor | None:
        """Lowers a lookup in a constant vector, such as one with a gain for each expert."""
        vector, indices = given["self"], given["indices"][0]
        if not self._rows.is_constant(vector) or vector.dim() != 1 or indices.dtype != torch.int64:
            return None
        marks = self._math.mark(self._columns(indices)[..., None], len(vector))
        return self._math.reduce("sum", self._math.binary("mul", marks, Fixed(vector)), -1)[..., 0]

    def _layer_norm(self, name: str, given: Given, result: Tensor) -> list[Tensor]:
        refuse_unless(len(given["normalized_shape"]) == 1, "it normalizes over several axes")
        operands = [given["input"], given["weight"], given["bias"], float(given["eps"]), True]
        return self._rows.op("norm", operands, [result.shape])

    def _product(self, name: str, given: Given, result: Tensor) -> Tensor | None:
        left, right = given["mat1" if name == "addmm" else "self"], given["mat2"]
        if (given.get("alpha", 1), given.get("beta", 1)) != (1, 1):
            return None
        if right.dim() == 2 and self._rows.is_constant(right):
            is_as_needed = right.T.is_contiguous() and right.dtype == torch.float32
            if right.numel() > _MOST_COPIED_WEIGHTS and not is_as_needed:
                return None
            weight = self._rows.held(right, right.T.contiguous())
            window = Window.of([1], {}, transposed=False)
            operands = [left, weight, None, *window[:5], "none"]
            (y,) = self._rows.op("float_convolution", operands, [result.shape])
        else:
            rows, columns = self._columns(left)[..., None, :], self._columns(right).mT
            products = self._math.binary("mul", rows, columns[..., None, :, :])
            y = self._math.reduce("sum", products, -1)[..., 0]
        return self._math.binary("add", y, self._math.term(given["self"])) if name == "addmm" else y

    def _convolution(self, name: str, given: Given, result: Tensor) -> Tensor | None:
        x, weight = given["input"], given["weight"]
        if given["transposed"] or x.dim() != 3 or len(x) != 1 or not self._rows.is_constant(weight):
            return None
        window = Window.of(weight.shape[2:], given, transposed=False)
        rows = self._rows.in_stretches(self._columns(x).mT)
        operands = [rows, weight, given["bias"], *window[:5], "none"]
        return self._rows.op("float_convolution", operands, [result.mT.shape])[0].mT
