"""Torch's recurrent layers in stock ops, for a traced graph, which cannot know what they will get.

The input may be a batch, one sequence or a PackedSequence, and the first state may be None.
Each function compiles as TorchScript.
"""

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def _packed(x: Tensor) -> PackedSequence | None:
    if torch.jit.is_scripting():
        return None
    else:
        return x if isinstance(x, PackedSequence) else None


def time_first(x: Tensor, batch_first: bool) -> Tensor:
    """Returns a layer's input as (length, batch, features), or as packed rows."""
    packed = _packed(x)
    if packed is not None:
        return packed.data
    if x.dim() == 2:
        return x.unsqueeze(1)
    if x.dim() != 3:
        raise RuntimeError(f"the input must have 2 or 3 dimensions, not {x.dim()}")
    return x.transpose(0, 1) if batch_first else x


def batch_sizes_of(x: Tensor) -> Tensor | None:
    packed = _packed(x)
    return None if packed is None else packed.batch_sizes


def part_of(states: tuple[Tensor, Tensor] | None, index: int) -> Tensor | None:
    """Returns an LSTM's hidden state or its cell state."""
    if states is None:
        return None
    return states[0] if index == 0 else states[1]


def with_layer_axis(state: Tensor | None) -> Tensor | None:
    """Returns the state of a cell as that of one layer."""
    return None if state is None else state.unsqueeze(0)


def first_state(state: Tensor | None, x: Tensor, rows: Tensor, count: int, size: int) -> Tensor:
    """Returns a state as (count, batch, size). `rows` is what `time_first` gives for `x`."""
    packed = _packed(x)
    shape = [count, rows.size(1) if packed is None else int(packed.batch_sizes[0]), size]
    if state is None:
        return rows.new_zeros(shape)
    batched = state.unsqueeze(1) if packed is None and x.dim() == 2 else state
    if list(batched.shape) != shape:
        raise RuntimeError(f"the state has shape {state.shape}, but should have {shape}")
    order = None if packed is None else packed.sorted_indices
    return batched if order is None else batched.index_select(1, order)


def last_state(state: Tensor, x: Tensor) -> Tensor:
    """Undoes `first_state`."""
    packed = _packed(x)
    if packed is None:
        return state.squeeze(1) if x.dim() == 2 else state
    order = packed.unsorted_indices
    return state if order is None else state.index_select(1, order)


def like_input(output: Tensor, x: Tensor, batch_first: bool) -> Tensor:
    """Undoes `time_first`."""
    if not torch.jit.is_scripting() and isinstance(x, PackedSequence):
        return x._replace(data=output)
    if x.dim() == 2:
        return output.squeeze(1)
    return output.transpose(0, 1) if batch_first else output


def layers(
    x: Tensor,
    batch_sizes: Tensor | None,
    hx: list[Tensor],
    params: list[Tensor],
    has_biases: bool,
    num_layers: int,
    bidirectional: bool,
    mode: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """Runs a stack of recurrent layers. Only an LSTM's last result is a cell state."""
    settings = params, has_biases, num_layers, 0.0, False, bidirectional
    if mode == "lstm":
        if batch_sizes is None:
            return torch.lstm(x, hx, *settings, False)
        return torch.lstm(x, batch_sizes, hx, *settings)
    if batch_sizes is not None:
        if mode == "gru":
            output, hidden = torch.gru(x, batch_sizes, hx[0], *settings)
        elif mode == "rnn_tanh":
            output, hidden = torch.rnn_tanh(x, batch_sizes, hx[0], *settings)
        else:
            output, hidden = torch.rnn_relu(x, batch_sizes, hx[0], *settings)
    elif mode == "gru":
        output, hidden = torch.gru(x, hx[0], *settings, False)
    elif mode == "rnn_tanh":
        output, hidden = torch.rnn_tanh(x, hx[0], *settings, False)
    else:
        output, hidden = torch.rnn_relu(x, hx[0], *settings, False)
    return output, hidden, hidden
