"""The reference of the `decode` op, which runs one program on the rows of many sequences.

The program's inputs are the rows' tokens, their positions, the rows that need logits, the
`tables` and the held tensors. Its output is those logits. The op changes the sequences' tensors in
place, and may return after any step. The kernel returns when a sequence wants no more steps, when
`signal` is not zero, or after `seconds`. The reference takes one step, and makes no drafts,
since those change no token.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from graph_quant.ops import ops, sampling
from graph_quant.ops.pages import PagedLayer
from graph_quant.ops.stock_ops import attention_weights
from graph_quant.program.native_steps import REFERENCES
from graph_quant.program.running import ProgramOp, interpret
from graph_quant_runtime.sequence import GREEDY, PAGE, Field, Status, wants_a_step


class SequenceTensors(NamedTuple):
    """The tensors of one sequence, apart from its pages. `TokenSequence.arrays` describes them."""

    state: Tensor
    tokens: Tensor
    settings: Tensor
    hidden: Tensor
    stops: Tensor
    logits: Tensor
    source: Tensor
    memory: Tensor


class _Row(NamedTuple):
    sequence: SequenceTensors
    pages: Sequence[Tensor]
    position: int


def _paged_attention(
    rows: list[_Row],
    is_int8: bool,
    _batch: None,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    reads_source: bool,
    offset: int,
    key_heads: int,
    head_size: int,
    scale: float,
    first_keys: Tensor | None,
    column: int,
    bias: Tensor | None,
    cap: float = 0.0,
    sinks: Tensor | None = None,
) -> Tensor:
    """Stores each row's key and value, and attends. `bias` is aligned with the last keys."""
    layer = PagedLayer(offset, key_heads, head_size, is_int8)
    sinks = None if sinks is None else sinks.reshape(1, -1, 1, 1)
    outputs = []
    for index, (sequence, pages, position) in enumerate(rows):
        if key is not None and value is not None:
            added = (x[index].reshape(key_heads, head_size) for x in (key, value))
            layer.store(pages[position // PAGE], position % PAGE, *added)
        length = int(sequence.state[Field.SOURCE_LENGTH]) if reads_source else position + 1
        first = 0 if first_keys is None else int(first_keys[length - 1, column])
        read = layer.read([*sequence.source] if reads_source else pages, length)
        keys, values = (x[:, first:].contiguous() for x in read)
        queries = query[index].reshape(key_heads, -1, head_size).contiguous()
        scores = (queries @ keys.mT * scale).reshape(1, -1, 1, length - first)
        mask = None if bias is None else bias[:, None, first - length :]
        weights = attention_weights(scores, mask, cap, sinks)
        outputs.append(weights.reshape(key_heads, -1, length - first) @ values)
    return torch.stack(outputs).reshape(query.shape)


def _in_doubles(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, *operands: function(x.double(), *operands).float()


# In float32, torch rounds a value differently by its place in the tensor.
_ALIKE_IN_ANY_ROW = {x: _in_doubles(REFERENCES[x]) for x in ("exp", "log", "log1p", "sum")}


def _read_memory(rows: list[_Row], _batch: None, offset: int, count: int) -> Tensor:
    return torch.stack([row.sequence.memory[None, offset : offset + count] for row in rows])


def _write_memory(rows: list[_Row], _batch: None, x: Tensor, offset: int) -> Tensor:
    for row, values in zip(rows, x, strict=True):
        row.sequence.memory[offset : offset + values.numel()] = values[0]
    return x


def _sequences(
    tensors: Sequence[Tensor], page_counts: Sequence[int]
) -> Iterator[tuple[SequenceTensors, Sequence[Tensor]]]:
    fixed = len(SequenceTensors._fields)
    for count in page_counts:
        yield SequenceTensors(*tensors[:fixed]), tensors[fixed : fixed + count]
        tensors = tensors[fixed + count :]


def _add_token(sequence: SequenceTensors, logits: Tensor) -> None:
    state = sequence.state
    seed, length = int(state[Field.SEED]), int(state[Field.LENGTH])
    known = sequence.tokens[None, :length]
    scores = ops.adjust_scores(logits[None], known, sequence.settings, sequence.hidden)[0]
    token = int(scores.argmax()) if seed == GREEDY else sampling.draw_token(scores, seed, length)
    if token < 0:
        state[Field.STATUS] = Status.NO_DISTRIBUTION
    else:
        sequence.tokens[length] = token
        state[Field.LENGTH] = length + 1
        if token in sequence.stops:
            state[Field.STATUS] = Status.STOPPED
    state[Field.CACHED] = state[Field.LENGTH] - 1


class Decode(ProgramOp, op="decode"):
    """Advances many sequences by one program."""

    steps: str
    tables: list[Tensor]
    held: int
    # The tensors of each sequence, and then its pages.
    texts: list[Tensor]
    page_counts: list[int]
    # Whether the KV cache is in int8.
    narrow: bool
    signal: Tensor

    @torch.inference_mode()
    def reference(self) -> list[Tensor]:
        rows: list[_Row] = []
        scored: list[int] = []
        stepping: list[SequenceTensors] = []
        for sequence, pages in _sequences(self.texts, self.page_counts):
            state = sequence.state.tolist()
            if wants_a_step(state, gives_logits=bool(sequence.logits.numel())):
                cached = state[Field.CACHED]
                end = cached + 1 if sequence.memory.numel() else state[Field.LENGTH]
                rows += [_Row(sequence, pages, position) for position in range(cached, end)]
                scored.append(len(rows) - 1)
                stepping.append(sequence)
        if not rows:
            return []

        inputs = [
            torch.stack([row.sequence.tokens[row.position] for row in rows])[:, None],
            self.signal.new_tensor([row.position for row in rows]),
            self.signal.new_tensor(scored),
        ]
        own_steps: dict[str, Callable[..., Tensor]] = {
            **_ALIKE_IN_ANY_ROW,
            "paged_attention": functools.partial(_paged_attention, rows, self.narrow),
            "read_memory": functools.partial(_read_memory, rows),
            "write_memory": functools.partial(_write_memory, rows),
        }
        (logits,) = interpret(self.steps, [*inputs, *self.tables], [], self.held, own_steps)
        for sequence, own_logits in zip(stepping, logits[:, 0], strict=True):
            cached, length = sequence.state[Field.CACHED], sequence.state[Field.LENGTH]
            if sequence.memory.numel() and cached + 1 < length:
                sequence.state[Field.CACHED] += 1
            elif sequence.logits.numel():
                sequence.logits.copy_(own_logits)
                sequence.state[Field.CACHED] = length
            else:
                _add_token(sequence, own_logits)
        return []
