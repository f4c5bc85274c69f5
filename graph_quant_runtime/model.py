"""`Model`, which is what `load` returns."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from graph_quant_runtime.encoder import Encoder, as_list
from graph_quant_runtime.errors import GraphQuantError, require
from graph_quant_runtime.folder import check_settings
from graph_quant_runtime.generation_options import GenerationOptions
from graph_quant_runtime.graph import Graph
from graph_quant_runtime.language_model import LanguageModel, Message
from graph_quant_runtime.program import FOLDER_PROGRAM, Flags, SavedProgram

if TYPE_CHECKING:
    from typing_extensions import Unpack

_Part = Graph | Encoder | LanguageModel
# For each kind of program, the class that runs it and the way that users call it.
_KINDS: dict[str, tuple[type[_Part], str]] = {
    "graph": (Graph, "model(...)"),
    "embedder": (Encoder, "encode"),
    "reranker": (Encoder, "predict"),
    "classifier": (Encoder, "predict"),
    "language model": (LanguageModel, "generate or chat"),
}
_MOST_THREADS = 2**16
_Wanted = TypeVar("_Wanted")


def _program_file(path: Path) -> Path:
    if not os.path.isdir(path):
        return path
    require(
        os.path.lexists(path / FOLDER_PROGRAM),
        f"{path} has no program; run graph-quant export on it, where graph-quant is installed",
    )
    return path / FOLDER_PROGRAM


def _is_pair(items: Sequence[object]) -> bool:
    return len(items) == 2 and all(isinstance(item, str) for item in items)


class Model:
    """A saved program that is ready to run. Threads may share it, and a pickle holds its path."""

    def __init__(self, path: Path, threads: int | None, *, verify: bool) -> None:
        self._reopen = functools.partial(load, path.absolute(), threads, verify=verify)
        flags = Flags.NONE if verify else Flags.SKIP_CHECKSUMS
        self._program = program = SavedProgram(_program_file(path), threads or 0, flags)
        try:
            interface = program.interface()
            # One of "graph", "embedder", "reranker", "classifier" and "language model".
            self.kind: str = interface["kind"]
            require(self.kind in _KINDS, f"{path} holds a {self.kind}; upgrade graph-quant for it")
            check_settings(program.file.parent, interface)
            self._part = _KINDS[self.kind][0](program, interface)
            # A classifier's labels, by index.
            self.labels: list[str] = interface["labels"]
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise GraphQuantError(
                f"{program.file} is damaged ({error!r}); copy or save it again"
            ) from error

    def __repr__(self) -> str:
        return f"<{self.kind} of {self._program.file}, on {self.threads} thread(s)>"

    def __reduce__(self) -> tuple[Callable[[], "Model"], tuple[()]]:
        return self._reopen, ()

    @property
    def threads(self) -> int:
        return self._program.threads

    def part(self, wanted: type[_Wanted], way: str = "") -> _Wanted:
        """Returns the object that does this kind's work. It is for graph-quant's own use."""
        own_way = _KINDS[self.kind][1]
        if way not in own_way or not isinstance(self._part, wanted):
            raise GraphQuantError(f"this {self.kind} has no {way}; use {own_way}")
        return self._part

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        """Runs a graph with its own signature. Arrays stand for its tensors, in and out."""
        return self.part(Graph, "model(...)")(args, kwargs)

    def encode(
        self,
        texts: str | Iterable[str],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        batch_size: int | None = None,
        normalize_embeddings: bool = False,
        truncate_dim: int | None = None,
        truncation: bool = True,
    ) -> NDArray[np.float32]:
        """Returns a vector for each text, as `SentenceTransformer.encode` does.

        A text past the model's limit is cut there. Without `truncation`, it is an error.
        """
        encoder = self.part(Encoder, "encode")
        width = encoder.truncate_dim if truncate_dim is None else truncate_dim
        require(
            width is None or (isinstance(width, int) and width > 0),
            f"truncate_dim must be a positive integer, not {width!r}",
        )
        is_single = isinstance(texts, str)
        items: list[Any] = [texts] if is_single else as_list(texts, "a text or a list of texts")
        prefix = encoder.prompt(prompt, prompt_name)
        vectors = encoder.run([(x,) for x in items], prefix, batch_size, truncation=truncation)
        vectors = np.ascontiguousarray(vectors[:, :width])
        if normalize_embeddings:
            vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
        return vectors[0] if is_single else vectors

    def predict(
        self,
        texts_or_pairs: str | Iterable[str | Sequence[str]],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        batch_size: int | None = None,
        truncation: bool = True,
    ) -> NDArray[np.float32]:
        """Returns a classifier's logits, or a reranker's scores as `CrossEncoder.predict` does.

        One text for a classifier, or one pair for a reranker, gives a result without a first axis.
        """
        encoder = self.part(Encoder, "predict")
        is_reranker = self.kind == "reranker"
        expected = "a list of pairs of texts" if is_reranker else "a list of texts or of pairs"
        is_text = isinstance(texts_or_pairs, str)
        items: list[Any] = [texts_or_pairs] if is_text else as_list(texts_or_pairs, expected)
        is_single = _is_pair(items) if is_reranker else is_text
        samples: list[Any] = [items]
        if not is_single:
            samples = [[x] if isinstance(x, str) else as_list(x, expected) for x in items]
        sizes = {2} if is_reranker else {1, 2}
        require(all(len(sample) in sizes for sample in samples), f"expected {expected}")
        prefix = encoder.prompt(prompt, prompt_name)
        scores = encoder.run(samples, prefix, batch_size, truncation=truncation)
        return scores[0] if is_single else scores

    def tokenize(self, text: str) -> list[int]:
        """Returns a text's ids, as a prompt for `generate`."""
        return self.part(LanguageModel, "generate").tokenizer.encode(text).ids

    def detokenize(self, token_ids: Iterable[int]) -> str:
        """Returns the text of the ids from `generate`, without special tokens."""
        return self.part(LanguageModel, "generate").tokenizer.decode([*map(int, token_ids)])

    def generate(
        self, token_ids: Sequence[int] | NDArray[np.integer], **options: "Unpack[GenerationOptions]"
    ) -> Iterator[int]:
        """Yields the ids that follow one prompt, with the end token if one comes.

        An option defaults to the folder's generation config. With no limit on the length, it goes
        on until an end token or the end of the context.
        """
        return self.part(LanguageModel, "generate").generate(token_ids, options)

    def chat(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, object]] | None = None,
        chat_template_kwargs: Mapping[str, object] | None = None,
        **options: "Unpack[GenerationOptions]",
    ) -> Iterator[str]:
        """Yields the assistant's answer in pieces. The options are those of `generate`."""
        model = self.part(LanguageModel, "chat")
        prompt = model.chat_prompt(messages, {"tools": tools, **(chat_template_kwargs or {})})
        return model.tokenizer.pieces(model.generate(prompt, options))


def load(path: str | os.PathLike[str], threads: int | None = None, *, verify: bool = True) -> Model:
    """Opens a .gq file, or a folder that has a program.

    By default the model has a thread for each core that the process may use. `verify=False` skips
    the weights' checksums, so that a weight is read only when it is used.
    """
    require(isinstance(path, str | os.PathLike), f"expected a path, not {type(path).__name__}")
    require(
        threads is None or (isinstance(threads, int) and 0 < threads <= _MOST_THREADS),
        f"threads must be None or an integer from 1 to {_MOST_THREADS}, not {threads!r}",
    )
    return Model(Path(path), threads, verify=verify)
