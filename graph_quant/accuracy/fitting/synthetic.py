"""Makes up inputs for a model: seeded tokens, pictures and sound, or the model's own text."""

import contextlib
import inspect
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional

from graph_quant._support.compat import torch_dynamo
from graph_quant._support.copying import Isolation, isolated
from graph_quant._support.errors import GraphQuantError, first_line
from graph_quant._support.tensors import axis_order, in_order
from graph_quant.accuracy.fitting.observing import FloatModel
from graph_quant.capture.call import Arguments, Call

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel

# Makes one call's arguments, with new values each time.
Maker = Callable[[torch.Generator], Arguments]

_SEQUENCES, _TOKENS = 8, 64
_VECTORS = 128
_MOST_FLOATS, _MOST_TOKENS = 2**19, 2**11
_PICTURES, _SIDE, _MOST_COLOURS = 2, 224, 4
_SAMPLES_OF_SOUND = 10 * 16000
_FRAMES = 1024
# What configs call the number of features in a frame of sound.
_WIDTHS_OF_FRAMES = ("num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel")
# For each sample in turn: the size of a scale's detail, relative to the next coarser one's.
_DETAIL = (0.5, 0.7, 0.85, 0.6)
_COLOURFULNESS = 0.4
# The spread and the reach of a photograph's values, after the usual normalization.
_PIXEL_RMS, _PIXEL_LIMIT = 1.2, 2.4
_SPEECH_RMS = _SPECTRUM_RMS = 0.5
# For data="self".
_WRITTEN_SEQUENCES, _WRITTEN_TOKENS = 32, 128
_SEQUENCES_TO_A_CALL = 4


def _detailed(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """Makes one sample of (channels, *sizes), with noise at every scale, as in natural signals."""
    channels, *sizes = shape
    kind = int(torch.randint(len(_DETAIL), (), generator=generator))
    # Some samples get edges and flat areas, and the others gradients.
    mode = "nearest" if kind % 2 else ("linear", "bilinear")[len(sizes) - 1]
    total, size = torch.zeros(1, *shape), 1.0
    for level in range(math.ceil(math.log2(max(sizes)))):
        cells = [min(2**level, side) for side in sizes]
        shared = torch.randn(1, 1, *cells, generator=generator)
        own = torch.randn(1, channels, *cells, generator=generator)
        total += size * functional.interpolate(shared + _COLOURFULNESS * own, sizes, mode=mode)
        size *= _DETAIL[kind]
    return total[0] / total.square().mean().sqrt().clamp(min=1e-6)


def pictures(count: int, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    samples = torch.stack([_detailed(shape, generator) for _ in range(count)])
    return (samples * _PIXEL_RMS).clamp(-_PIXEL_LIMIT, _PIXEL_LIMIT)


def _sound(count: int, generator: torch.Generator) -> Tensor:
    """Makes noise whose loudness comes and goes."""
    loudness = _detailed((1, count), generator)
    hum = functional.avg_pool1d(torch.randn(1, count + 7, generator=generator), 8, 1) * 8**0.5
    return _SPEECH_RMS * loudness * (hum + torch.randn(1, count, generator=generator) / 4)


def _float_dtype(model: nn.Module) -> torch.dtype:
    return next((x.dtype for x in model.parameters() if x.is_floating_point()), torch.float32)


def _tokens_for(
    config: "PretrainedConfig", generator: torch.Generator, *, is_decoder: bool = False
) -> Tensor:
    text = config.get_text_config(decoder=True) if is_decoder else config.get_text_config()
    positions = getattr(text, "max_position_embeddings", None) or 0
    # RoBERTa's first two positions are not for tokens.
    length = min(_TOKENS, positions - 2) if positions > 2 else _TOKENS
    return torch.randint(text.vocab_size, (_SEQUENCES, length), generator=generator)


def _main_input(model: "PreTrainedModel", name: str, generator: torch.Generator) -> Tensor | None:
    config = model.config
    if name == "input_ids":
        return _tokens_for(config, generator)
    config = getattr(config, "encoder", None) or config
    if name == "pixel_values":
        config = getattr(config, "vision_config", config)
        size = getattr(config, "image_size", None) or _SIDE
        sides = (size, size) if isinstance(size, int) else tuple(size)
        return pictures(_PICTURES, (getattr(config, "num_channels", 3), *sides), generator)
    if name == "input_values":
        return _sound(_SAMPLES_OF_SOUND, generator)
    if name == "input_features" and hasattr(config, "max_source_positions"):
        shape = (1, config.num_mel_bins, 2 * config.max_source_positions)
        return _SPECTRUM_RMS * _detailed(shape, generator)
    if name == "input_features":
        config = getattr(config, "encoder_config", config)
        widths = (getattr(config, key, None) for key in _WIDTHS_OF_FRAMES)
        if width := next(filter(None, widths), None):
            return _SPECTRUM_RMS * _detailed((1, _FRAMES, width), generator)
    return None


def _maker_for_transformers(model: "PreTrainedModel") -> Maker | None:
    name = str(model.main_input_name)
    parameters = torch_dynamo.signature_of(model).parameters
    if name not in parameters:
        return None

    def make(generator: torch.Generator) -> Arguments:
        main = _main_input(model, name, generator)
        if main is None:
            raise ValueError(f"its config does not give the shape of {name}")
        batch = {name: main.to(_float_dtype(model)) if main.is_floating_point() else main}
        if name == "input_ids" and "attention_mask" in parameters:
            batch["attention_mask"] = torch.ones_like(main)
        if "decoder_input_ids" in parameters:
            decoded = _tokens_for(model.config, generator, is_decoder=True)
            # One picture or recording gets as many tokens as the decoder has room for.
            room = getattr(model.config, "max_target_positions", None) or _TOKENS
            batch["decoder_input_ids"] = decoded.view(len(main), -1)[:, :room]
        return Arguments((), batch)

    return make


def maker_of_pictures(model: nn.Module, shape: tuple[int, ...]) -> Maker:
    dtype = _float_dtype(model)
    return lambda generator: Arguments((pictures(_PICTURES, shape, generator).to(dtype),), {})


def declared_maker(model: nn.Module) -> Maker | None:
    """Returns a maker for a model of transformers or timm, which say what they take."""
    if hasattr(type(model), "main_input_name") and hasattr(model, "config"):
        return _maker_for_transformers(model)
    settings = vars(model).get("pretrained_cfg")
    if isinstance(settings, dict) and "input_size" in settings:
        return maker_of_pictures(model, tuple(settings["input_size"]))
    return None


def first_layer(model: nn.Module) -> nn.Module | None:
    """Returns the first layer with a weight matrix, if the model takes one argument."""
    parameters = torch_dynamo.signature_of(model).parameters.values()
    named = [x for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
    if sum(x.default is inspect.Parameter.empty for x in named) > 1:
        return None
    for layer in model.modules():
        if any(weight.dim() > 1 for weight in layer.parameters(recurse=False)):
            return layer
    return None


def colours_read_by(layer: nn.Module | None) -> int:
    """Returns the number of colours that a layer reads, or zero if it reads no pixels."""
    channels = layer.in_channels if isinstance(layer, nn.Conv2d) else 0
    return channels if channels <= _MOST_COLOURS else 0


def maker_of_tokens(table: nn.Embedding) -> Maker:
    rows = table.num_embeddings
    shape = (_SEQUENCES, _TOKENS // 2)
    return lambda generator: Arguments((torch.randint(rows, shape, generator=generator),), {})


def _is_picture(x: Tensor) -> bool:
    return x.is_floating_point() and x.dim() == 4 and x.shape[1] <= _MOST_COLOURS


def _fixed_value(name: str, like: Tensor, shape: tuple[int, ...]) -> Tensor | None:
    """Makes an input that its name shows to be no data: all tokens are real, and in order."""
    if "mask" in name or like.dtype == torch.bool:
        is_additive = like.is_floating_point() and like.dim() > 2
        hides = any(word in name for word in ("padding", "attn_mask", "src_mask", "tgt_mask"))
        return torch.zeros(shape) if hides or is_additive else torch.ones(shape)
    if like.is_floating_point() or like.is_complex():
        return None
    if "position" in name and shape:
        return torch.arange(shape[-1]).expand(shape)
    if any(word in name for word in ("type", "segment", "offset")):
        return torch.zeros(shape)
    return torch.ones(shape) if "len" in name else None


class Example:
    """A maker of calls with the shapes of an example, and none of its values."""

    def __init__(self, model: nn.Module, example: Arguments) -> None:
        self._call = Call(model, *example)

    def shapes_to_try(self) -> list[list[tuple[int, ...]]]:
        """Returns choices of the tensors' shapes: the most useful first, the example's last."""
        tensors = self._call.tensors
        exact = [tuple(x.shape) for x in tensors]
        first = tensors[0]
        if first.dim() < 2:
            return [exact]
        is_vectors = first.is_floating_point() and first.dim() == 2
        batch = _VECTORS if is_vectors else _SEQUENCES
        if first.dim() > 3:
            batch = _PICTURES

        def with_batch(size: int) -> list[tuple[int, ...]]:
            return [(size, *shape[1:]) if shape[:1] == exact[0][:1] else shape for shape in exact]

        # Large samples get no larger a batch than the example's, which the model is known to fit.
        most_values = _MOST_FLOATS if first.is_floating_point() else _MOST_TOKENS
        room = max(len(first), most_values // max(math.prod(exact[0][1:]), 1))
        batched = with_batch(min(batch, room))
        if first.is_floating_point() or first.dim() != 2:
            return [batched, exact]
        whole = with_batch(batch)
        longer = [(batch, _TOKENS) if shape == whole[0] else shape for shape in whole]
        return [longer, batched, exact]

    def call(
        self,
        shapes: list[tuple[int, ...]],
        tokens: Callable[[tuple[int, ...]], Tensor],
        generator: torch.Generator,
    ) -> Arguments:
        tensors = []
        for name, like, shape in zip(self._call.names, self._call.tensors, shapes, strict=True):
            values = _fixed_value(name.lower(), like, shape)
            if values is None and _is_picture(like):
                values = pictures(shape[0], shape[1:], generator)
            elif values is None and like.is_floating_point():
                values = torch.randn(shape, generator=generator)
            elif values is None:
                values = tokens(shape)
            tensors.append(in_order(values.to(like.dtype), axis_order(like)))
        made: Arguments = self._call.run(lambda *args, **kwargs: Arguments(args, kwargs), tensors)
        return made


def writes_text(model: nn.Module) -> bool:
    """Whether it is a transformers model that continues a text from its tokens alone."""
    can_generate = getattr(model, "can_generate", None)
    if not (callable(can_generate) and can_generate()):
        return False
    takes_text = getattr(model, "main_input_name", None) == "input_ids"
    return takes_text and not getattr(model.config, "is_encoder_decoder", False)


def _sampled(source: FloatModel, model: "PreTrainedModel") -> Tensor:
    """Samples token sequences from `model`, which is a copy from `source`."""
    generator = torch.Generator().manual_seed(0)

    def add_gumbel_noise(_: Tensor, scores: Tensor) -> Tensor:
        """Makes the largest score a sample, and leaves the user's generator alone."""
        return scores - torch.empty_like(scores).exponential_(generator=generator).log_()

    config = model.config.get_text_config()
    length = min(
        _WRITTEN_TOKENS, getattr(config, "max_position_embeddings", None) or _WRITTEN_TOKENS
    )
    # Each sequence starts from another token, so that they differ in subject.
    first = torch.randint(config.vocab_size, (_WRITTEN_SEQUENCES, 1), generator=generator)
    # Without the model's own settings for sampling and stopping.
    for part in model.modules():
        if "generation_config" in vars(part):
            part.generation_config = type(part.generation_config)()
    # The guard would slow every step, and one call shows whether the model writes to a weight.
    with source.guard():
        model(input_ids=first[:1])
    is_16_bit = model.dtype.itemsize < 4
    with source.watching(model, lambda *_: None) if is_16_bit else contextlib.nullcontext():
        sequences: Tensor = model.generate(
            input_ids=first,
            attention_mask=torch.ones_like(first),
            max_length=length,
            use_cache=True,
            logits_processor=[add_gumbel_noise],
        )
    return sequences


@torch.no_grad()
def own_text(model: object) -> list[Arguments]:
    if not (isinstance(model, nn.Module) and writes_text(model)):
        raise GraphQuantError(
            f'data="self" needs a decoder-only language model of transformers, and this is a '
            f"{type(model).__name__}; give batches of real inputs, or leave data out"
        )

    def write(isolation: Isolation) -> Tensor:
        source = FloatModel(model, [], isolation)
        with contextlib.closing(source), source.copy() as duplicate:
            return _sampled(source, duplicate)

    try:
        sequences = isolated(model, write)
    except Exception as error:
        raise GraphQuantError(
            f'data="self" failed, since the model cannot generate ({first_line(error)}); give '
            "batches of real inputs, or leave data out"
        ) from error
    return [Arguments((), {"input_ids": part}) for part in sequences.split(_SEQUENCES_TO_A_CALL)]
