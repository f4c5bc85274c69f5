"""Quantized LSTM, GRU and RNN layers and cells."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence

from graph_quant._support.compat import torch_modules
from graph_quant._support.pickling import class_pickled_as
from graph_quant.eager.layers import QuantizedLayer
from graph_quant.eager.lazy_weight import weight_of
from graph_quant.eager.matrices import LayerPart, Matrix


@class_pickled_as("Direction")
class Direction(LayerPart):
    """One direction of one layer of a recurrent module."""

    if TYPE_CHECKING:
        bias_ih: Tensor | None
        bias_hh: Tensor | None

    def __init__(self, ih: Matrix, hh: Matrix, mode: str, *, reverse: bool) -> None:
        super().__init__()
        self.weight_ih, self.weight_hh = ih, hh
        self.mode, self.reverse = mode, reverse

    def forward(
        self, x: Tensor, batch_sizes: Tensor | None, hidden: Tensor, cell: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        gates = self.weight_ih.linear(x, self.bias_ih)
        return self.weight_hh.recur(
            gates, batch_sizes, hidden, cell, self.bias_hh, self.mode, self.reverse
        )


def _mode(layer: nn.Module) -> str:
    if isinstance(layer, nn.RNNBase):
        return layer.mode.lower()
    if isinstance(layer, nn.RNNCell):
        return f"rnn_{layer.nonlinearity}"
    return "lstm" if isinstance(layer, nn.LSTMCell) else "gru"


class _Recurrent(QuantizedLayer):
    """A recurrent layer or cell. The biases stay its own, and its directions borrow them."""

    @classmethod
    def weight_names(cls, layer: nn.Module) -> list[str]:
        directions = torch_modules.recurrent_parameter_names(layer)
        return [name for names in directions for name in names if name.startswith("weight_")]

    @classmethod
    def reason_to_stay_float(cls, layer: nn.Module) -> str | None:
        return "an LSTM with proj_size is not quantized" if getattr(layer, "proj_size", 0) else None

    def adopt(self, matrices: dict[str, Matrix]) -> None:
        torch_modules.forget_flat_weights(self)
        self.directions = nn.ModuleList(
            Direction(matrices[ih], matrices[hh], _mode(self), reverse=ih.endswith("_reverse"))
            for ih, hh, *_ in torch_modules.recurrent_parameter_names(self)
        )
        self._lend_biases()

    def release(self) -> None:
        del self.directions

    def _members(self, kind: str) -> dict[str, tuple[nn.Module, str]]:
        """Maps the name of each "weight" or "bias" to its direction and its name there."""
        suffixes = torch_modules.direction_suffixes(self)
        return {
            f"{kind}_{side}{suffix}": (direction, f"{kind}_{side}")
            for suffix, direction in zip(suffixes, self.directions, strict=True)
            for side in ("ih", "hh")
        }

    def matrices(self) -> dict[str, Matrix]:
        return {name: getattr(*member) for name, member in self._members("weight").items()}

    def _lend_biases(self) -> None:
        for name, (direction, own_name) in self._members("bias").items():
            direction.register_parameter(own_name, torch_modules.own_parameters(self).get(name))

    def __getattr__(self, name: str) -> Any:
        """Lets the float layer's weights still be read by name."""
        if name.startswith("weight_") and name in self.weight_names(self):
            return weight_of(self.matrices()[name])
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Tensor | nn.Module) -> None:
        super().__setattr__(name, value)
        if name.startswith("bias_"):
            self._lend_biases()

    def _apply(self, *args: object, **kwargs: object) -> nn.Module:
        super()._apply(*args, **kwargs)
        self._lend_biases()
        return self

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        # In a pickle of format 1, only the directions have the biases.
        for name, member in self._members("bias").items():
            torch_modules.own_parameters(self).setdefault(name, getattr(*member))


class _Layers(_Recurrent):
    __overloads__ = {"forward": ["forward_tensor", "forward_packed"]}  # noqa: RUF012

    def flatten_parameters(self) -> None:
        pass

    @property
    def all_weights(self) -> list[list[nn.Parameter]]:
        return [
            [getattr(self, name) for name in names]
            for names in torch_modules.recurrent_parameter_names(self)
        ]

    @torch.jit.ignore
    def forward(self, input: Any, hx: Any = None) -> Any:
        run = self.forward_packed if isinstance(input, PackedSequence) else self.forward_tensor
        return run(input, hx)

    def _stack(
        self, x: Tensor, batch_sizes: Tensor | None, given: list[Tensor], batch: int
    ) -> tuple[Tensor, list[Tensor]]:
        """Runs all the layers. `given` is empty, or the hidden state and an LSTM's cell state."""
        direction_count = 2 if self.bidirectional else 1
        shape = [self.num_layers * direction_count, batch, self.hidden_size]
        for state in given:
            if list(state.shape) != shape:
                raise RuntimeError(f"the state has shape {state.shape}, but should have {shape}")
        states = given if len(given) > 0 else [x.new_zeros(shape)] * 2
        outputs: list[Tensor] = []
        hiddens: list[Tensor] = []
        cells: list[Tensor] = []
        for index, direction in enumerate(self.directions):
            cell = states[1][index] if self.mode == "LSTM" else None
            output, hidden, last_cell = direction(x, batch_sizes, states[0][index], cell)
            outputs.append(output)
            hiddens.append(hidden)
            cells.append(last_cell)
            if len(outputs) == direction_count:
                x = torch.cat(outputs, -1) if direction_count == 2 else output
                outputs.clear()
                if index + 1 < shape[0]:
                    x = functional.dropout(x, float(self.dropout), self.training)
        return x, [torch.stack(hiddens), torch.stack(cells)]

    def _run_tensor(self, x: Tensor, given: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        if x.dim() == 2:
            batched = [state.unsqueeze(1) for state in given]
            x, states = self._stack(x.unsqueeze(1), None, batched, batch=1)
            return x.squeeze(1), [state.squeeze(1) for state in states]
        if x.dim() != 3:
            raise RuntimeError(f"the input must have 2 or 3 dimensions, not {x.dim()}")
        x = x.transpose(0, 1) if self.batch_first else x
        x, states = self._stack(x, None, given, x.size(1))
        return x.transpose(0, 1) if self.batch_first else x, states

    def _run_packed(
        self, x: PackedSequence, given: list[Tensor]
    ) -> tuple[PackedSequence, list[Tensor]]:
        data, batch_sizes, order, inverse = x
        if order is not None:
            given = [state.index_select(1, order) for state in given]
        data, states = self._stack(data, batch_sizes, given, int(batch_sizes[0]))
        if inverse is not None:
            hidden = states[0].index_select(1, inverse)
            states = [hidden, states[1].index_select(1, inverse) if self.mode == "LSTM" else hidden]
        return PackedSequence(data, batch_sizes, order, inverse), states


class QuantizedLSTM(_Layers, nn.LSTM):
    @torch.jit.export
    def forward_tensor(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        output, states = self._run_tensor(input, [] if hx is None else [hx[0], hx[1]])
        return output, (states[0], states[1])

    @torch.jit.export
    def forward_packed(
        self, input: PackedSequence, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[PackedSequence, tuple[Tensor, Tensor]]:
        output, states = self._run_packed(input, [] if hx is None else [hx[0], hx[1]])
        return output, (states[0], states[1])


class _OneState(_Layers):
    @torch.jit.export
    def forward_tensor(self, input: Tensor, hx: Tensor | None = None) -> tuple[Tensor, Tensor]:
        output, states = self._run_tensor(input, [] if hx is None else [hx])
        return output, states[0]

    @torch.jit.export
    def forward_packed(
        self, input: PackedSequence, hx: Tensor | None = None
    ) -> tuple[PackedSequence, Tensor]:
        output, states = self._run_packed(input, [] if hx is None else [hx])
        return output, states[0]


class QuantizedGRU(_OneState, nn.GRU):
    pass


class QuantizedRNN(_OneState, nn.RNN):
    pass


class _Cell(_Recurrent):
    def _step(self, x: Tensor, hidden: Tensor | None, cell: Tensor | None) -> tuple[Tensor, Tensor]:
        if x.dim() != 1 and x.dim() != 2:
            raise RuntimeError(f"the input must have 1 or 2 dimensions, not {x.dim()}")
        hidden = self._zeros(x) if hidden is None else hidden
        if x.dim() == 2:
            return self.directions[0](x.unsqueeze(0), None, hidden, cell)[1:]
        cell = None if cell is None else cell.unsqueeze(0)
        _, last, last_cell = self.directions[0](x[None, None], None, hidden.unsqueeze(0), cell)
        return last.squeeze(0), last_cell.squeeze(0)

    def _zeros(self, x: Tensor) -> Tensor:
        return x.new_zeros([self.hidden_size] if x.dim() == 1 else [x.size(0), self.hidden_size])


class QuantizedLSTMCell(_Cell, nn.LSTMCell):
    def forward(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        if hx is None:
            return self._step(input, None, self._zeros(input))
        return self._step(input, hx[0], hx[1])


class _OneStateCell(_Cell):
    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        return self._step(input, hx, None)[0]


class QuantizedGRUCell(_OneStateCell, nn.GRUCell):
    pass


class QuantizedRNNCell(_OneStateCell, nn.RNNCell):
    pass
