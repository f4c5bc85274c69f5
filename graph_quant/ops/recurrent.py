"""The recurrent op."""

import itertools

import torch
from torch import Tensor

from graph_quant._support.errors import GraphQuantError, require
from graph_quant.ops.checks import check_float
from graph_quant.ops.linear import WeightedOp, check_weight
from graph_quant.ops.rotate import check_rotation
from graph_quant.ops.spec import ops
from graph_quant.ops.stock_ops import step_cell

GATE_COUNTS = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}


class Recurrent(WeightedOp, op="recurrent"):
    """Runs one direction of one recurrent layer, given the gates that its input makes."""

    gates: Tensor
    batch_sizes: Tensor | None
    hidden: Tensor
    cell: Tensor | None
    mode: str
    reverse: bool

    def describe(self) -> tuple[Tensor, Tensor, Tensor]:
        gates, hidden, cell, mode = self.gates, self.hidden, self.cell, self.mode
        batch_sizes = self.batch_sizes
        require(mode in GATE_COUNTS, f"unknown mode '{mode}'")
        check_float(gates.dtype, "gates")
        check_float(hidden.dtype, "hidden")
        require(hidden.dim() == 2, "hidden must have shape [batch, size]")
        require(
            cell is not None and cell.shape == hidden.shape if mode == "lstm" else cell is None,
            "an LSTM, and only an LSTM, takes a cell state, shaped like hidden",
        )
        check_float(None if cell is None else cell.dtype, "cell")
        size = hidden.shape[1]
        width = GATE_COUNTS[mode] * size
        check_weight(self.packed, self.bias, size, self.group_size)
        check_rotation(self.rotation, size)
        require(
            self.weight_scale.shape[0] == width, f"weight must have {width} rows for mode {mode}"
        )
        if gates.shape[1:] != ((hidden.shape[0], width) if batch_sizes is None else (width,)):
            raise GraphQuantError(
                f"gates {list(gates.shape)} do not fit hidden {list(hidden.shape)}"
            )
        require(
            batch_sizes is None or (batch_sizes.dtype, batch_sizes.dim()) == (torch.int64, 1),
            "batch_sizes must be an int64 vector",
        )
        output = gates.new_empty((*gates.shape[:-1], size))
        last_cell = gates.new_empty((0,) if cell is None else cell.shape)
        return output, gates.new_empty(hidden.shape), last_cell

    def reference(self) -> tuple[Tensor, Tensor, Tensor]:
        gates = self.gates
        rows = gates.float().contiguous().flatten(0, -2)
        batch, size = self.hidden.shape
        sizes = [batch] * len(gates) if self.batch_sizes is None else self.batch_sizes.tolist()
        require(
            sum(sizes) == len(rows)
            and all(a >= b for a, b in itertools.pairwise([batch, *sizes, 0])),
            "batch_sizes must fall from at most the state's batch and add up to the rows of gates",
        )
        h = self.hidden.float().contiguous().clone()
        c = torch.zeros_like(h) if self.cell is None else self.cell.float().contiguous().clone()
        output = rows.new_empty(len(rows), size)
        layer = *self.packed, self.bias, size, self.group_size
        steps = list(zip(rows.split(sizes), output.split(sizes), strict=True)) if sizes else []
        for step_gates, step_output in reversed(steps) if self.reverse else steps:
            n = len(step_gates)
            with torch.autocast("cpu", enabled=False):
                hidden_gates = ops.dynamic_linear(h[:n], *layer, rotation=self.rotation)
            h[:n], c[:n] = step_cell(self.mode, step_gates, hidden_gates, h[:n], c[:n])
            step_output.copy_(h[:n])
        output = output.view(*gates.shape[:-1], size).to(gates.dtype)
        last_cell = gates.new_empty(0) if self.cell is None else c.to(gates.dtype)
        return output, h.to(gates.dtype), last_cell
