"""Turns samples into calls of a Hugging Face model, and makes some up where there are none."""

import inspect
import itertools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from graph_quant._support.errors import GraphQuantError, first_line, required
from graph_quant.capture.call import Arguments, named_tensors
from graph_quant.cli.data import Data
from graph_quant.cli.data.tables import Sample, Texts
from graph_quant.cli.hugging_face import Pretrained

if TYPE_CHECKING:
    from PIL.Image import Image
    from transformers import PreTrainedModel

_Batch = dict[str, Any]

_PAIRS = [
    (
        "When could we see the cliffs?",
        "The ferry left the harbour at dawn, and by noon we could see the cliffs of the north "
        "coast.",
    ),
    (
        "Is it a good film?",
        "I wanted to like this film, but the plot wanders and the jokes fall flat.",
    ),
    (
        "How long does rice take to cook?",
        "Please restart the server after you have changed the settings in the second file.",
    ),
    (
        "What was on the table?",
        "What a wonderful surprise it was to find fresh bread on the table!",
    ),
]
_MOST_TOKENS, _MOST_DECODED = 256, 24
_PADDED_TOGETHER = 3
_KINDS = {
    "input_ids": "text",
    "pixel_values": "images",
    "input_features": "audio",
    "input_values": "audio",
}


@dataclass
class Inputs:
    """The calls of a model. Each has one sample, so that the first is a cheap example."""

    calls: list[Arguments]
    is_noise: bool = False
    # For a model of text, the sample of each call.
    samples: list[Sample] = field(default_factory=list)
    # The first samples again, in one padded batch.
    padded: list[Arguments] = field(default_factory=list)
    # What the tokenizer gives and the model passes over.
    ignored: list[str] = field(default_factory=list)


def _token_limit(pretrained: Pretrained) -> int:
    """Returns the most tokens of a sample. A model without a limit may give -1 for its own."""
    limits = (
        getattr(pretrained.model.config.get_text_config(), "max_position_embeddings", 0),
        getattr(pretrained.tokenizer, "model_max_length", 0),
    )
    return min([_MOST_TOKENS, *(limit for limit in limits if limit and limit > 0)])


def _encoded(pretrained: Pretrained, texts: list[Texts]) -> _Batch:
    """Tokenizes texts or pairs as one batch. Where only some have a second text, it is left out."""
    columns = [[*column] for column in zip(*texts, strict=False)]
    options = {"truncation": True, "max_length": _token_limit(pretrained), "return_tensors": "pt"}
    return dict(pretrained.tokenizer(*columns, padding=len(texts) > 1, **options))


def _built_in_texts(model: "PreTrainedModel") -> list[Texts]:
    kind = type(model).__name__
    is_ranker = "SequenceClassification" in kind and model.config.num_labels == 1
    return [pair if is_ranker or "QuestionAnswering" in kind else pair[1:] for pair in _PAIRS]


def _noise(pretrained: Pretrained, name: str) -> _Batch:
    config = pretrained.model.config
    if name == "input_ids":
        length = min(16, _token_limit(pretrained) // 2)
        ids = torch.randint(config.get_text_config().vocab_size, (1, length))
        return {name: ids, "attention_mask": torch.ones_like(ids)}
    if name == "pixel_values":
        if pretrained.image_processor:
            pixels = torch.randint(256, (256, 256, 3), dtype=torch.uint8).numpy()
            image = required("PIL.Image", "an image", "media").fromarray(pixels)
            return _image_batch(pretrained, image)
        config = getattr(config, "vision_config", config)
        size = getattr(config, "image_size", 224)
        sides = (size, size) if isinstance(size, int) else size
        return {name: torch.randn(1, getattr(config, "num_channels", 3), *sides)}
    if name in _KINDS and pretrained.feature_extractor:
        two_seconds = torch.randn(2 * pretrained.feature_extractor.sampling_rate)
        return _audio_batch(pretrained, two_seconds.numpy() / 8)
    if name == "input_features" and hasattr(config, "max_source_positions"):
        return {name: torch.randn(1, config.num_mel_bins, 2 * config.max_source_positions) / 2}
    if name == "input_values":
        return {name: torch.randn(1, 16000)}
    raise GraphQuantError(
        f"cannot make an example {name} for this model; give --data saved tensors"
    )


def _image_batch(pretrained: Pretrained, image: "Image") -> _Batch:
    if getattr(pretrained.model.config, "num_channels", 3) == 1:
        image = image.convert("L")
    return dict(pretrained.image_processor(image, return_tensors="pt"))


def _audio_batch(pretrained: Pretrained, samples: np.ndarray) -> _Batch:
    extract = pretrained.feature_extractor
    return dict(extract(samples, sampling_rate=extract.sampling_rate, return_tensors="pt"))


def _decoder_ids(model: "PreTrainedModel", batch: _Batch, *, is_noise: bool) -> Tensor:
    """Makes up a decoder's tokens. For real speech and images, the float model writes them."""
    if "input_ids" not in batch and not is_noise and model.can_generate():
        options = {"do_sample": False, "num_beams": 1, "use_cache": True}
        made = model.generate(
            **batch, max_new_tokens=_MOST_DECODED, return_dict_in_generate=True, **options
        )
        return made["sequences"].clone()
    vocabulary = model.config.get_text_config(decoder=True).vocab_size
    ids = batch.get("input_ids", torch.randint(vocabulary, (1, 8)))[:, :7] % vocabulary
    start = getattr(model.config, "decoder_start_token_id", None) or 0
    return torch.cat([ids.new_full((len(ids), 1), start), ids], 1)


def _is_passed_over(model: "PreTrainedModel", batch: _Batch, name: str) -> bool:
    without = {key: x for key, x in batch.items() if key != name}
    zeroed = {**batch, name: batch[name] * 0}
    outputs = [named_tensors(model(**x)).values() for x in (without, batch, zeroed)]
    return all(a.equal(b) and a.equal(c) for a, b, c in zip(*outputs, strict=True))


class _Maker:
    def __init__(self, pretrained: Pretrained, data: Data | None) -> None:
        self.pretrained, self.data, self.model = pretrained, data, pretrained.model
        self.parameters = inspect.signature(self.model.forward).parameters
        # A model such as CLIP takes a text and an image.
        has_both = hasattr(self.model, "get_text_features") and "pixel_values" in self.parameters
        self.names = ["input_ids", "pixel_values"] if has_both else [self.model.main_input_name]
        self.inputs = Inputs([])
        kinds = [_KINDS.get(name, name) for name in self.names]
        if data and not {*kinds, "tensors"} & {*data.kinds}:
            raise GraphQuantError(
                f"--data gives {' or '.join(data.kinds)}, but {pretrained.name} takes {kinds[0]}"
            )

    def _batches(self, name: str) -> list[_Batch]:
        kind = _KINDS.get(name)
        pretrained = self.pretrained
        data = self.data if self.data and kind in self.data.kinds else None
        needs = {"text": "tokenizer", "images": "image_processor", "audio": "feature_extractor"}
        part: Any = getattr(pretrained, needs[kind]) if kind else None
        if data and part is None:
            raise GraphQuantError(
                f"{pretrained.name} has no {needs[str(kind)].replace('_', ' ')} to read {kind} "
                "with; give --data saved tensors"
            )
        if kind == "text" and part is not None:
            samples = data.samples if data else [*map(Sample, _built_in_texts(self.model))]
            encoded = [(sample, _encoded(pretrained, [sample.texts])) for sample in samples]
            encoded = [(sample, batch) for sample, batch in encoded if batch[name].numel()]
            self.inputs.samples = [sample for sample, _ in encoded]
            return [batch for _, batch in encoded]
        if data and kind == "images":
            return [_image_batch(pretrained, image) for image in data.images()]
        if data:
            return [_audio_batch(pretrained, samples) for samples in data.audio(part.sampling_rate)]
        self.inputs.is_noise = True
        return [_noise(pretrained, name)]

    def _completed(self, batch: _Batch) -> _Batch:
        """Removes from a batch what the model cannot take, and adds what it needs besides."""
        is_open = any(x.kind == x.VAR_KEYWORD for x in self.parameters.values())
        batch = {
            key: x
            for key, x in batch.items()
            if isinstance(x, Tensor) and (is_open or key in self.parameters)
            if key not in self.inputs.ignored
        }
        # A classifier such as BART's makes them from its input, and needs them to be as long.
        makes_its_own = type(self.model).__name__.endswith(("Classification", "QuestionAnswering"))
        if "decoder_input_ids" in self.parameters.keys() - batch.keys() and not makes_its_own:
            batch["decoder_input_ids"] = _decoder_ids(
                self.model, batch, is_noise=self.inputs.is_noise
            )
        configs = (getattr(part, "config", None) for part in self.model.modules())
        has_cache = any(getattr(config, "use_cache", False) for config in configs)
        return batch | ({"use_cache": False} if has_cache else {})

    def _samples(self) -> list[_Batch]:
        if self.data and self.data.kinds == ["tensors"]:
            name = self.names[0]
            like = None
            if name in _KINDS:
                like = Arguments((), {name: _noise(self.pretrained, name)[name]})
            calls = self.data.calls(self.model, like)
            return [dict(zip(self.parameters, x.args, strict=False)) | x.kwargs for x in calls]
        first, *others = sorted(map(self._batches, self.names), key=len, reverse=True)
        return [x | y for x, y in zip(first, itertools.cycle(others[0] if others else [{}]))]

    def make(self) -> Inputs:
        inputs = self.inputs
        samples = self._samples()
        if not samples:
            raise GraphQuantError("the tokenizer finds no token in any sample")
        first = self._completed(samples[0])
        self.pretrained.check_weights(first)
        unnamed = [name for name in first if name not in (*self.parameters, "use_cache")]
        inputs.ignored = [name for name in unnamed if _is_passed_over(self.model, first, name)]
        first = {name: x for name, x in first.items() if name not in inputs.ignored}
        batches = [first, *map(self._completed, samples[1:])]
        inputs.calls = [Arguments((), batch) for batch in batches]
        if len(inputs.samples) > 1 and len(self.names) == 1 and self.pretrained.tokenizer.pad_token:
            texts = [sample.texts for sample in inputs.samples[:_PADDED_TOGETHER]]
            batch = _encoded(self.pretrained, texts)
            inputs.padded = [Arguments((), self._completed(batch))]
        return inputs


def inputs_for(pretrained: Pretrained, data: Data | None = None) -> Inputs:
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(0)
            return _Maker(pretrained, data).make()
    except GraphQuantError:
        raise
    except Exception as error:
        raise GraphQuantError(
            f"cannot make inputs for {pretrained.name} ({first_line(error)[:200]}); give --data "
            "saved tensors, or name a factory that returns (model, example_args)"
        ) from error
