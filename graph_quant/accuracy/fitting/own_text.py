"""`data="self"`: text that a language model writes, to be fitted on."""

import contextlib
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from graph_quant._support.copying import Isolation, isolated
from graph_quant._support.errors import GraphQuantError, first_line
from graph_quant.accuracy.fitting.running import FloatModel
from graph_quant.capture.call import Arguments

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_TEXTS, _TOKENS = 32, 128
_TEXTS_TO_A_CALL = 4


def writes_text(model: nn.Module) -> bool:
    """Whether it is a transformers model that continues a text from its tokens alone."""
    can_generate = getattr(model, "can_generate", None)
    if not (callable(can_generate) and can_generate()):
        return False
    takes_text = getattr(model, "main_input_name", None) == "input_ids"
    return takes_text and not getattr(model.config, "is_encoder_decoder", False)


def _sampled(source: FloatModel, model: "PreTrainedModel") -> Tensor:
    """`model` is a copy from `source`."""
    generator = torch.Generator().manual_seed(0)

    def add_gumbel_noise(_: Tensor, scores: Tensor) -> Tensor:
        """The largest score is then a sample, and the user's own generator is left alone."""
        return scores - torch.empty_like(scores).exponential_(generator=generator).log_()

    config = model.config.get_text_config()
    length = min(_TOKENS, getattr(config, "max_position_embeddings", None) or _TOKENS)
    # Each text starts from another token, so that they differ in subject.
    first = torch.randint(config.vocab_size, (_TEXTS, 1), generator=generator)
    # Without the model's own settings for sampling and stopping.
    for part in model.modules():
        if "generation_config" in vars(part):
            part.generation_config = type(part.generation_config)()
    # The guard would slow every step, and one call shows whether the model writes to a weight.
    with source.guard():
        model(input_ids=first[:1])
    is_narrow = model.dtype.itemsize < 4
    with source.watching(model, lambda *_: None) if is_narrow else contextlib.nullcontext():
        texts: Tensor = model.generate(
            input_ids=first,
            attention_mask=torch.ones_like(first),
            max_length=length,
            use_cache=True,
            logits_processor=[add_gumbel_noise],
        )
    return texts


@torch.no_grad()
def own_text(model: object) -> list[Arguments]:
    if not (isinstance(model, nn.Module) and writes_text(model)):
        raise GraphQuantError(
            f'data="self" needs a decoder-only language model of transformers, and this is a '
            f"{type(model).__name__}; give batches of real inputs, or leave data out"
        )

    def write(isolation: Isolation) -> Tensor:
        with FloatModel(model, (), isolation) as source, source.copy() as duplicate:
            return _sampled(source, duplicate)

    try:
        texts = isolated(model, write)
    except Exception as error:
        raise GraphQuantError(
            f'data="self" failed, since the model cannot generate ({first_line(error)}); give '
            "batches of real inputs, or leave data out"
        ) from error
    return [Arguments((), {"input_ids": part}) for part in texts.split(_TEXTS_TO_A_CALL)]
