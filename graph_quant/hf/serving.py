"""The server's backends for compiled models of transformers and sentence-transformers."""

import base64
import contextlib
import io
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from graph_quant import api
from graph_quant._support.errors import GraphQuantError, first_line, require, required
from graph_quant.hf.loop.decoders import Decoders
from graph_quant_runtime.encoder import Texts
from graph_quant_runtime.language_model import Message, PromptLimits
from graph_quant_runtime.server import backends
from graph_quant_runtime.server.backends import Encoded, Prompt, Reader

# These kinds of RoPE write new frequencies to the model when a sequence grows long.
_CHANGING_ROPE = ("dynamic", "longrope")
# For a model that states no limit of its own.
_CONTEXT = 32768
_MOST_PIXELS = 25_000_000


def can_be_shared(model: PreTrainedModel) -> bool:
    """Whether no request leaves anything in the compiled model that another would read."""
    rope_types = " ".join(str(getattr(module, "rope_type", "")) for module in model.modules())
    if any(name in rope_types for name in _CHANGING_ROPE):
        return False
    # The native loop refuses a model that is changed by a step.
    prompt = torch.ones(1, 2, dtype=torch.int64)
    model.generate(prompt, attention_mask=prompt, max_new_tokens=2)
    decoders: Decoders = vars(model)["forward"].attachment(Decoders)
    return decoders.first() is not None


def _for_a_processor(part: Mapping[str, Any]) -> Mapping[str, Any]:
    if part["type"] == "text":
        return part
    content = base64.b64decode(part["image_url"]["url"].partition(",")[2])
    formats = ("PNG", "JPEG", "WEBP", "GIF")
    image = required("PIL.Image", "an image", "media").open(io.BytesIO(content), formats=formats)
    require(
        image.width * image.height <= _MOST_PIXELS, f"an image has over {_MOST_PIXELS:,} pixels"
    )
    return {"type": "image", "image": image.convert("RGB")}


def _in_parts(message: Mapping[str, Any]) -> Message:
    content = message["content"]
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return {**message, "content": [*map(_for_a_processor, parts)]}


class LibraryWriter:
    """A `Writer` over `generate`, which only supplies the logits of each step."""

    kind = backends.LANGUAGE_MODEL

    def __init__(self, model: PreTrainedModel, processor: Any) -> None:
        self._model, self._processor = api.compile(model), processor
        self._tokenizer = tokenizer = getattr(processor, "tokenizer", processor)
        config = model.config.get_text_config()
        self.defaults: Mapping[str, object] = model.generation_config.to_diff_dict()
        model.generation_config = GenerationConfig(pad_token_id=0)
        self.vocabulary: int = config.vocab_size
        context = getattr(config, "max_position_embeddings", None) or _CONTEXT
        longest_token = max(map(len, tokenizer.get_vocab()))
        self.limits = PromptLimits(context, "shorten it", self.vocabulary, longest_token)
        self.template = str(processor.chat_template or "")
        # A model that takes images may keep their positions from one step to the next.
        self._takes_images = processor is not tokenizer
        is_shared = not self._takes_images and can_be_shared(model)
        self._turn = contextlib.nullcontext() if is_shared else threading.Lock()

    def tokenize(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text))

    def decode(self, tokens: Sequence[int], skips_special_tokens: bool = True) -> str:
        options = {
            "skip_special_tokens": skips_special_tokens,
            "clean_up_tokenization_spaces": False,
        }
        return str(self._tokenizer.decode(tokens, **options))

    def tokenizer_json(self) -> str:
        backend = getattr(self._tokenizer, "backend_tokenizer", None)
        require(backend is not None, "this needs a tokenizer of the tokenizers library")
        return str(backend.to_str())  # type: ignore[union-attr]

    def chat_prompt(self, messages: list[Message], variables: Mapping[str, object]) -> Prompt:
        is_text = all(isinstance(message["content"], str) for message in messages)
        require(is_text or self._takes_images, "this model reads only text")
        processor = self._processor
        try:
            chat = [*map(_in_parts, messages)] if self._takes_images else messages
            options = {"add_generation_prompt": True, **variables}
            text = self.limits.checked_text(
                processor.apply_chat_template(chat, tokenize=False, **options)
            )
            parts: list[Any] = [x["content"] for x in chat] if self._takes_images else []
            images = [x["image"] for own in parts for x in own if x["type"] == "image"]
            pictures = {"images": images} if images else {}
            inputs = processor(text=text, **pictures, add_special_tokens=False, return_tensors="pt")
        except Exception as error:
            raise GraphQuantError(f"the model refuses these: {first_line(error)}") from error
        tokens = self.limits.checked_tokens(inputs.pop("input_ids")[0].tolist())
        inputs.pop("attention_mask", None)
        return Prompt(tokens, len(tokens), dict(inputs) if images else {})

    def write(self, prompt: Prompt, reader: Reader) -> None:
        def force_the_readers_token(_: Tensor, logits: Tensor) -> Tensor:
            forced = torch.zeros_like(logits)
            forced[0, reader.choose(logits[0].float().numpy(force=True))] = 1
            return forced

        def has_enough(ids: Tensor, _: object, **__: object) -> Tensor:
            return torch.tensor([not reader.add(ids[0, -1:].tolist())])

        ids = torch.from_numpy(prompt.tokens)[None]
        with self._turn:
            # Its client may have left while it waited.
            if reader.add([]):
                self._model.generate(
                    input_ids=ids,
                    attention_mask=torch.ones_like(ids),
                    max_new_tokens=reader.final_length - ids.shape[1],
                    logits_processor=[force_the_readers_token],
                    stopping_criteria=[has_enough],
                    **prompt.extras,
                )


class LibraryScorer:
    """A `Scorer` over a `SentenceTransformer` or a `CrossEncoder`."""

    def __init__(self, model: Any) -> None:
        self._model = api.compile(model)
        self.kind = backends.EMBEDDER if hasattr(model, "encode") else backends.RERANKER
        self.max_length: int | None = model.max_seq_length

    def run(self, samples: Sequence[Texts]) -> list[Encoded]:
        model = self._model
        if self.kind == backends.EMBEDDER:
            rows = model.encode([text for (text,) in samples], show_progress_bar=False)
        else:
            rows = model.predict(samples, show_progress_bar=False)
        prompt = model.prompts.get(model.default_prompt_name) or ""
        counts = [len(model.tokenizer.encode(prompt + x[0], *x[1:])) for x in samples]
        limit = self.max_length or max(counts)
        return [
            Encoded(np.asarray(row, np.float32).reshape(-1), min(count, limit), count > limit)
            for row, count in zip(rows, counts, strict=True)
        ]
