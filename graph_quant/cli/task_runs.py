"""Finds a Hugging Face model's task from its outputs, and runs both models for its figures."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from graph_quant._support.errors import GraphQuantError
from graph_quant.capture.call import Arguments, named_tensors
from graph_quant.cli import tasks
from graph_quant.cli.hugging_face import Embed, Pretrained
from graph_quant.cli.model_inputs import Inputs


def _outputs(model: Callable[..., object], call: Arguments) -> dict[str, Tensor]:
    with torch.no_grad():
        return named_tensors(call.run(model))


def _logit_count(pretrained: Pretrained, inputs: Inputs) -> int | None:
    """For a model that gives one row of logits for a sample."""
    logits = _outputs(pretrained.model, inputs.calls[0]).get("logits")
    return logits.shape[1] if logits is not None and logits.dim() == 2 else None


def check_labels(pretrained: Pretrained, inputs: Inputs) -> None:
    """Before the slow work."""
    if pretrained.embeds:
        if all(len(sample.texts) == 2 for sample in inputs.samples):
            tasks.numeric_labels(inputs.samples)
        return
    count = _logit_count(pretrained, inputs)
    if count == 1:
        tasks.numeric_labels(inputs.samples)
    elif count and pretrained.has_classes:
        tasks.class_indices(inputs.samples, pretrained.model.config.id2label)
    else:
        raise GraphQuantError(
            "--label-column is for a model that puts a text in one class, for a reranker, or for "
            f"a sentence embedder with -o FOLDER/; this is a {type(pretrained.model).__name__}"
        )


def _vectors(embed: Embed, texts: list[str]) -> tasks.Both | None:
    """None for a model that gives each text a vector for each token."""
    before, after = next(iter(embed(texts).values()))
    return (torch.stack(before), torch.stack(after)) if before[0].dim() == 1 else None


def task_figures(
    pretrained: Pretrained, saved: nn.Module, inputs: Inputs, embed: Embed | None
) -> list[tasks.TaskFigure]:
    samples = inputs.samples
    if not samples:
        return []
    if embed:
        has_pairs = samples[0].label is not None and all(len(x.texts) == 2 for x in samples)
        vectors = _vectors(embed, [sample.texts[0] for sample in samples])
        second = _vectors(embed, [sample.texts[1] for sample in samples]) if has_pairs else None
        return tasks.embedder_figures(vectors, samples, second) if vectors else []
    count = _logit_count(pretrained, inputs)
    if count is None or (count > 1 and samples[0].label is None):
        return []
    before, after = (
        torch.cat([_outputs(model, call)["logits"] for call in inputs.calls])
        for model in (pretrained.model, saved)
    )
    if count == 1:
        return tasks.ranker_figures((before[:, 0], after[:, 0]), samples)
    classes = tasks.class_indices(samples, pretrained.model.config.id2label)
    return tasks.classifier_figures((before, after), classes)
