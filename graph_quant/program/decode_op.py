"""Reference of the decoding loop, which runs one program on the rows of many texts.

The program's inputs are the rows' tokens, their positions, the rows that need logits, the
`tables` and the held tensors. Its output is those logits. The op changes the texts' tensors in
place, and may return after any step. The kernel returns when a text wants no more steps, when
`signal` is not zero, or after `seconds`. The reference takes one step.
"""

import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from graph_quant.ops import ops, sampling
from graph_quant.ops.pages import PAGE, PagedLayer
from graph_quant.ops.stock_ops import attention_weights
from graph_quant.program.native_steps import ROW_STEPS
from graph_quant.program.running import ProgramOp, interpret

GREEDY = -1


class Field(enum.IntEnum):
    """The places in a text's state."""

    # How many positions have their keys and values in the pages.
    CACHED = 0
    # How many tokens are known.
    LENGTH = 1
    # The text wants no more steps once it is this long. Drafts may take it further.
    PAUSE = 2
    # The length that its tokens, its pages and the tables have room for.
    END = 3
    STATUS = 4
    # For sampling, or GREEDY.
    SEED = 5
    MOST_DRAFTED = 6
    SOURCE_LENGTH = 7


class Status(enum.IntEnum):
    RUNNING = 0
    STOPPED = 1
    NO_DISTRIBUTION = 2


class SequenceTensors(NamedTuple):
    """In the op's `texts`, the text's pages follow these."""

    state: Tensor
    tokens: Tensor
    # As in `adjust_scores`.
    settings: Tensor
    hidden: Tensor
    # The tokens that end it.
    stops: Tensor
    # If not empty, this gets the last token's logits, and the op picks no token.
    logits: Tensor
    # The pages of what an encoder gave.
    source: Tensor
    # What recurrent layers carry from token to token. If it is not empty, a step takes one token.
    memory: Tensor


class _Row(NamedTuple):
    text: SequenceTensors
    pages: Sequence[Tensor]
    position: int


def wants_a_step(state: Sequence[int], gives_logits: bool) -> bool:
    if gives_logits:
        return state[Field.CACHED] < state[Field.LENGTH]
    return state[Field.STATUS] == Status.RUNNING and state[Field.LENGTH] < state[Field.PAUSE]


def _paged_attention(
    rows: list[_Row],
    narrow: bool,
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
    """The last values in each row of `bias` go to the last keys."""
    layer, outputs = PagedLayer(offset, key_heads, head_size, narrow), []
    for index, (text, pages, position) in enumerate(rows):
        if key is not None and value is not None:
            added = (x[index].reshape(key_heads, head_size) for x in (key, value))
            layer.store(pages[position // PAGE], position % PAGE, *added)
        length = int(text.state[Field.SOURCE_LENGTH]) if reads_source else position + 1
        first = 0 if first_keys is None else int(first_keys[length - 1, column])
        read = layer.read([*text.source] if reads_source else pages, length)
        keys, values = (x[:, first:].contiguous() for x in read)
        queries = query[index].reshape(key_heads, -1, head_size).contiguous()
        scores = (queries @ keys.mT * scale).reshape(1, -1, 1, length - first)
        mask = None if bias is None else bias[:, None, first - length :]
        weights = attention_weights(
            scores, mask, cap, None if sinks is None else sinks.reshape(1, -1, 1, 1)
        )
        outputs.append(weights.reshape(key_heads, -1, length - first) @ values)
    return torch.stack(outputs).reshape(query.shape)


def _read_memory(rows: list[_Row], _batch: None, offset: int, count: int) -> Tensor:
    return torch.stack([row.text.memory[None, offset : offset + count] for row in rows])


def _write_memory(rows: list[_Row], _batch: None, x: Tensor, offset: int) -> Tensor:
    for row, values in zip(rows, x, strict=True):
        row.text.memory[offset : offset + values.numel()] = values[0]
    return x


def _texts(
    tensors: Sequence[Tensor], page_counts: Sequence[int]
) -> Iterator[tuple[SequenceTensors, Sequence[Tensor]]]:
    fixed = len(SequenceTensors._fields)
    for count in page_counts:
        yield SequenceTensors(*tensors[:fixed]), tensors[fixed : fixed + count]
        tensors = tensors[fixed + count :]


def _write_draft(text: SequenceTensors) -> int:
    """After the known tokens. Returns its length."""
    state = text.state.tolist()
    length = state[Field.LENGTH]
    room = min(state[Field.MOST_DRAFTED], state[Field.END] - length - 1)
    if text.logits.numel() or text.memory.numel() or room <= 0:
        return 0
    draft = sampling.draft_from_text(text.tokens[:length].tolist(), room)
    text.tokens[length : length + len(draft)] = text.tokens.new_tensor(draft)
    return len(draft)


def _add_tokens(text: SequenceTensors, logits: Tensor) -> None:
    """One for each row of logits, for as long as they are the drafted ones."""
    state, seed = text.state, int(text.state[Field.SEED])
    for row in logits:
        length = int(state[Field.LENGTH])
        known = text.tokens[None, :length]
        scores = ops.adjust_scores(row[None], known, text.settings, text.hidden)[0]
        is_greedy = seed == GREEDY
        token = int(scores.argmax()) if is_greedy else sampling.draw_token(scores, seed, length)
        if token < 0:
            state[Field.STATUS] = Status.NO_DISTRIBUTION
            break
        was_drafted = token == text.tokens[length]
        text.tokens[length], state[Field.LENGTH] = token, length + 1
        if token in text.stops:
            state[Field.STATUS] = Status.STOPPED
        if not was_drafted or state[Field.STATUS] != Status.RUNNING:
            break
    state[Field.CACHED] = state[Field.LENGTH] - 1


class Decode(ProgramOp, op="decode"):
    """Advances many sequences by one program."""

    steps: str
    tables: list[Tensor]
    held: int
    texts: list[Tensor]
    page_counts: list[int]
    # Whether the KV cache is in int8.
    narrow: bool
    signal: Tensor

    @torch.inference_mode()
    def reference(self) -> list[Tensor]:
        rows: list[_Row] = []
        scored: list[int] = []
        shares: list[tuple[SequenceTensors, int]] = []
        for text, pages in _texts(self.texts, self.page_counts):
            state = text.state.tolist()
            if wants_a_step(state, bool(text.logits.numel())):
                drafted, cached = _write_draft(text), state[Field.CACHED]
                end = cached + 1 if text.memory.numel() else state[Field.LENGTH] + drafted
                rows += [_Row(text, pages, position) for position in range(cached, end)]
                scored += range(len(rows) - drafted - 1, len(rows))
                shares.append((text, drafted + 1))
        if not rows:
            return []

        inputs = [
            torch.stack([row.text.tokens[row.position] for row in rows])[:, None],
            self.signal.new_tensor([row.position for row in rows]),
            self.signal.new_tensor(scored),
        ]
        own_steps: dict[str, Callable[..., Tensor]] = {
            **ROW_STEPS,
            "paged_attention": functools.partial(_paged_attention, rows, self.narrow),
            "read_memory": functools.partial(_read_memory, rows),
            "write_memory": functools.partial(_write_memory, rows),
        }
        (logits,) = interpret(self.steps, [*inputs, *self.tables], [], self.held, own_steps)
        counts = [count for _, count in shares]
        for (text, _), own_logits in zip(shares, logits[:, 0].split(counts), strict=True):
            if text.memory.numel() and text.state[Field.CACHED] + 1 < text.state[Field.LENGTH]:
                text.state[Field.CACHED] += 1
            elif text.logits.numel():
                text.logits.copy_(own_logits[0])
                text.state[Field.CACHED] = text.state[Field.LENGTH]
            else:
                _add_tokens(text, own_logits)
        return []
