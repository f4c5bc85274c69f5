"""One model's decoding program, with the tables that it reads and the callers that share it."""

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from graph_quant._support.compat import torch_dispatch
from graph_quant._support.errors import first_line
from graph_quant._support.tensors import memory_of
from graph_quant.config import Config
from graph_quant.decoding.lowering import Lowered
from graph_quant.decoding.positions import Tables
from graph_quant.decoding.refusal import Refusal, refuse_unless
from graph_quant.engine.inputs import has_plain_memory
from graph_quant.ops import ops
from graph_quant.program.program import Program
from graph_quant.program.running import Held
from graph_quant.program.text import to_text
from graph_quant_runtime.kept_prompts import KeptPrompts
from graph_quant_runtime.locks import Lock
from graph_quant_runtime.program import Array
from graph_quant_runtime.sequence import TokenSequence
from graph_quant_runtime.sharing import SharedSteps


@contextlib.contextmanager
def in_plain_modes() -> Iterator[None]:
    """Turns inference mode and gradients off, for making tensors that outlive the request."""
    with torch_dispatch.inference_mode(False), torch.no_grad():
        yield


def _take_steps(
    program: str,
    tables: Tables,
    held: Held,
    is_int8: bool,
    drafts: Tensor | None,
    sequences: Sequence[TokenSequence],
    signal: Array,
    seconds: float,
) -> None:
    tensors = [torch.from_numpy(x) for sequence in sequences for x in sequence.arrays()]
    page_counts = [len(sequence.pages) for sequence in sequences]
    weights, stop = (tables.tensors, held.ready()), torch.from_numpy(signal)
    ops.decode.default(program, *weights, tensors, page_counts, is_int8, stop, seconds, drafts)


class Decoder:
    def __init__(
        self, lowered: Lowered, config: Config, weights: Sequence[Tensor], drafts: Tensor | None
    ) -> None:
        """Takes the model's own tensors as `weights`, since their aliases count no writes."""
        self.is_int8 = config.attention == "int8"
        self.layers, self.memory_size = lowered.layers, lowered.memory_size
        self.vocabulary, self.readable_tokens = lowered.vocabulary, lowered.readable_tokens
        self.special_tokens = lowered.special_tokens
        self._lowered, self._tables = lowered, Tables()
        self._extending = Lock()
        # Why the tables go no further, once that is known.
        self.limit = ""
        # A recurrent state cannot go back to where two prompts part.
        self.kept_tokens = 0 if self.memory_size else config.reuse_prompts
        self.prompts = KeptPrompts(self.kept_tokens)
        self._watched = [
            x for x in weights if self.kept_tokens and x.numel() and has_plain_memory(x)
        ]
        self.page_bytes = self.layers.own[-1].end if self.layers.own else 0
        self._program = to_text(lowered.program)
        given = self._program, self._tables, Held(lowered.weights), self.is_int8, drafts
        self.steps = SharedSteps(functools.partial(_take_steps, *given))

    def new_sequence(self) -> TokenSequence:
        return TokenSequence(self.page_bytes, self.memory_size)

    def drop_outdated_prompts(self) -> object:
        """Forgets the kept prompts if a weight has changed. Returns the weights' version."""
        # Torch counts no write through `data`, which is how PEFT swaps an adapter. Quantized
        # codes are too many to read each time, and change only together with their scales.
        checksum, write_counts = 0, []
        for x in self._watched:
            if x.is_floating_point():
                checksum = zlib.crc32(memory_of(x), checksum)
            elif not x.is_inference():
                write_counts.append(x._version)
        self.prompts.set_version((checksum, write_counts))
        return checksum, write_counts

    def standalone(self, positions: int) -> tuple[Program, list[Tensor]]:
        """Returns the program and its weights, which begin with the tables of so many positions."""
        program = self._lowered.program
        inputs = [*program.inputs.items()]
        own_count = len(inputs) - len(self._tables.tensors)
        weights = dict(inputs[own_count:]) | program.weights
        tensors = [*self._tables.first(positions, self._lowered.positions), *self._lowered.weights]
        return replace(program, inputs=dict(inputs[:own_count]), weights=weights), tensors

    def reach(self, positions: int, lower_at: Callable[[int], Lowered]) -> int:
        """Extends the tables towards that many positions, and returns how many of those they have.

        `lower_at` lowers the step anew at a position where the model's Python begins to take other
        branches, as at a window's edge.
        """
        tables = self._tables
        if tables.count < positions and not self.limit:
            with self._extending, in_plain_modes():
                while tables.count < positions and not self.limit:
                    self._add_position(lower_at)
        return min(tables.count, positions)

    def reach_within(self, windows: Sequence[int | None], start: int) -> int:
        """Returns how many positions read no key that a cache with these windows has dropped.

        `windows` has a length or None for each layer. The positions before `start` read none.
        """
        end, layers = self._tables.count, self._lowered.attended_layers
        lengths = torch.tensor([windows[layer] or end for layer in layers], device="cpu")
        first_kept = torch.arange(start, end, device="cpu")[:, None] + 1 - lengths
        reads_dropped = (self._tables.tensors[0][start:end] < first_kept).any(1).nonzero()
        return start + int(reads_dropped[0]) if len(reads_dropped) else end

    def _add_position(self, lower_at: Callable[[int], Lowered]) -> None:
        position = self._tables.count
        try:
            if position == self._lowered.positions.end:
                later = lower_at(position)
                refuse_unless(self._is_same_step(later), "it takes another kind of step")
                self._lowered = later
            self._tables.add_position(self._lowered.positions)
        except Refusal as refusal:
            self.limit = f"at position {position} {refusal}"
        except (RuntimeError, IndexError) as error:
            self.limit = f"its Python does something else at {position}: {first_line(error)}"

    def _is_same_step(self, other: Lowered) -> bool:
        pairs = zip(other.weights, self._lowered.weights, strict=False)
        return to_text(other.program) == self._program and all(
            a.data_ptr() == b.data_ptr() or torch.equal(a, b) for a, b in pairs
        )
