"""Measures a result by its task: accuracy on labels, and the overlap of rankings."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from graph_quant._support.errors import GraphQuantError, first_few
from graph_quant.capture.call import Arguments, named_tensors
from graph_quant.cli.data.tables import Sample
from graph_quant.cli.hugging_face import Embed, Pretrained
from graph_quant.cli.model_inputs import Inputs

_TOP = 10
# A ranking is cut to at most half of its candidates, and a top of one would say little.
_LEAST_CANDIDATES = 4
_OVERLAP = "ranking_overlap"

# A row for each sample, from the float model and from the saved one.
Both = tuple[Tensor, Tensor]


@dataclass
class TaskFigure:
    name: str
    description: str
    # A share. The overlap of rankings has none for the float model.
    before: float | None
    after: float

    def __str__(self) -> str:
        before = "" if self.before is None else f"{self.before:.1%} before, "
        return f"{self.description}: {before}{self.after:.1%}{' after' if before else ''}"


def class_indices(samples: Sequence[Sample], names: Mapping[int, str]) -> Tensor:
    """A label is a class's name, in any case, or its index."""
    known = {str(index): index for index in names}
    known |= {name.casefold(): index for index, name in names.items()}
    # A spreadsheet may save 1 as 1.0.
    labels = [str(sample.label).casefold() for sample in samples]
    labels = [label if label in known else label.removesuffix(".0") for label in labels]
    if unknown := [label for label in labels if label not in known]:
        raise GraphQuantError(
            f"the label {unknown[0]!r} is none of the model's classes; use an index from 0 to "
            f"{len(names) - 1}, or one of {first_few([*names.values()], 8)}"
        )
    return torch.tensor([known[label] for label in labels])


def numeric_labels(samples: Sequence[Sample]) -> Tensor:
    try:
        return torch.tensor([float(str(sample.label)) for sample in samples])
    except ValueError as error:
        raise GraphQuantError(
            f"this model gives scores, so its labels must be numbers ({error})"
        ) from None


def _share(are_right: Tensor) -> float:
    return float(are_right.double().mean())


def _accuracy(description: str, are_right: Sequence[Tensor]) -> list[TaskFigure]:
    before, after = are_right
    return (
        [TaskFigure("accuracy", description, _share(before), _share(after))] if len(before) else []
    )


def classifier_figures(logits: Both, classes: Tensor) -> list[TaskFigure]:
    are_right = [x.argmax(1) == classes for x in logits]
    return _accuracy(f"accuracy on {len(classes)} labels", are_right)


def _kept_in_top(scores: Both, candidates: int) -> Tensor:
    """For each of the float model's best candidates in each row, whether it is still among them."""
    before, after = (x.topk(min(_TOP, candidates // 2)).indices for x in scores)
    return (before[..., None] == after[..., None, :]).any(-1).flatten()


def _order_accuracy(scores: Both, labels: Tensor) -> list[TaskFigure]:
    is_better = labels[:, None] > labels
    are_right = [(x[:, None] > x)[is_better] for x in scores]
    return _accuracy("pairs of samples that are ranked as their labels are", are_right)


def ranker_figures(scores: Both, samples: Sequence[Sample]) -> list[TaskFigure]:
    """Each query's candidates are ranked, or all the samples if no query has enough."""
    by_query, everything = defaultdict(list), list(range(len(samples)))
    for index, sample in enumerate(samples):
        by_query[sample.texts[0]].append(index)
    lists = [x for x in by_query.values() if len(x) >= _LEAST_CANDIDATES] or [everything]
    figures = []
    if len(samples) >= _LEAST_CANDIDATES:
        kept = [_kept_in_top((scores[0][x], scores[1][x]), len(x)) for x in lists]
        description = f"overlap of the best candidates, in {len(lists)} ranking(s)"
        figures.append(TaskFigure(_OVERLAP, description, None, _share(torch.cat(kept))))
    if samples[0].label is not None:
        figures += _order_accuracy(scores, numeric_labels(samples))
    return figures


def _similarities(vectors: Tensor) -> Tensor:
    unit = functional.normalize(vectors.float(), dim=1)
    return (unit @ unit.T).fill_diagonal_(-torch.inf)


def embedder_figures(
    vectors: Both, samples: Sequence[Sample], second: Both | None
) -> list[TaskFigure]:
    """Each sample ranks the others. `second` has the vectors of the pairs' second texts."""
    others, figures = len(samples) - 1, []
    similarities = _similarities(vectors[0]), _similarities(vectors[1])
    if others >= _LEAST_CANDIDATES:
        description = f"overlap of each sample's {min(_TOP, others // 2)} nearest others"
        figures.append(
            TaskFigure(_OVERLAP, description, None, _share(_kept_in_top(similarities, others)))
        )
    if samples[0].label is None or not others:
        return figures
    if second:
        before, after = map(functional.cosine_similarity, vectors, second)
        return figures + _order_accuracy((before, after), numeric_labels(samples))
    numbers = {label: index for index, label in enumerate({sample.label for sample in samples})}
    classes = torch.tensor([numbers[sample.label] for sample in samples])
    are_right = [classes[x.argmax(1)] == classes for x in similarities]
    return figures + _accuracy("samples whose nearest other one has their label", are_right)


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
            numeric_labels(inputs.samples)
        return
    count = _logit_count(pretrained, inputs)
    if count == 1:
        numeric_labels(inputs.samples)
    elif count and pretrained.has_classes:
        class_indices(inputs.samples, pretrained.model.config.id2label)
    else:
        raise GraphQuantError(
            "--label-column is for a model that puts a text in one class, for a reranker, or for "
            f"a sentence embedder with -o FOLDER/; this is a {type(pretrained.model).__name__}"
        )


def _vectors(embed: Embed, texts: list[str]) -> Both | None:
    """None for a model that gives each text a vector for each token."""
    before, after = next(iter(embed(texts).values()))
    return (torch.stack(before), torch.stack(after)) if before[0].dim() == 1 else None


def task_figures(
    pretrained: Pretrained, saved: nn.Module, inputs: Inputs, embed: Embed | None
) -> list[TaskFigure]:
    samples = inputs.samples
    if not samples:
        return []
    if embed:
        has_pairs = samples[0].label is not None and all(len(x.texts) == 2 for x in samples)
        vectors = _vectors(embed, [sample.texts[0] for sample in samples])
        second = _vectors(embed, [sample.texts[1] for sample in samples]) if has_pairs else None
        return embedder_figures(vectors, samples, second) if vectors else []
    count = _logit_count(pretrained, inputs)
    if count is None or (count > 1 and samples[0].label is None):
        return []
    before, after = (
        torch.cat([_outputs(model, call)["logits"] for call in inputs.calls])
        for model in (pretrained.model, saved)
    )
    if count == 1:
        return ranker_figures((before[:, 0], after[:, 0]), samples)
    classes = class_indices(samples, pretrained.model.config.id2label)
    return classifier_figures((before, after), classes)
