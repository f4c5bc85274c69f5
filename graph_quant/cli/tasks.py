"""Measures a result by its task: accuracy on labels, and the overlap of rankings."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from graph_quant._support.errors import GraphQuantError, first_few
from graph_quant.capture.call import named_tensors
from graph_quant.cli.data.tables import Sample
from graph_quant.cli.hugging_face import Embed, Embeddings, Pretrained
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
        if self.before is None:
            return f"{self.description}: {self.after:.1%}"
        return f"{self.description}: {self.before:.1%} before, {self.after:.1%} after"


def _class_indices(samples: Sequence[Sample], names: Mapping[int, str]) -> Tensor:
    """Returns each label's class. A label is a class's name, in any case, or its index."""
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


def _numeric_labels(samples: Sequence[Sample]) -> Tensor:
    try:
        return torch.tensor([float(str(sample.label)) for sample in samples])
    except ValueError as error:
        raise GraphQuantError(
            f"this model gives scores, so its labels must be numbers ({error})"
        ) from None


def _are_pairs(samples: Sequence[Sample]) -> bool:
    return all(len(sample.texts) == 2 for sample in samples)


def _share(are_right: Tensor) -> float:
    return float(are_right.double().mean())


def _accuracy(description: str, are_right: Sequence[Tensor]) -> list[TaskFigure]:
    before, after = are_right
    if not len(before):
        return []
    return [TaskFigure("accuracy", description, _share(before), _share(after))]


def _kept_in_top(scores: Both, candidates: int) -> Tensor:
    """Whether each of the float model's best candidates in each row is still among the best."""
    before, after = (x.topk(min(_TOP, candidates // 2)).indices for x in scores)
    return (before[..., None] == after[..., None, :]).any(-1).flatten()


def _order_accuracy(scores: Both, labels: Tensor) -> list[TaskFigure]:
    is_better = labels[:, None] > labels
    are_right = [(x[:, None] > x)[is_better] for x in scores]
    return _accuracy("pairs of samples that are ranked as their labels are", are_right)


def ranker_figures(scores: Both, samples: Sequence[Sample]) -> list[TaskFigure]:
    """Compares the rankings of each query's candidates, or of all samples if none has enough."""
    by_query = defaultdict(list)
    everything = list(range(len(samples)))
    for index, sample in enumerate(samples):
        by_query[sample.texts[0]].append(index)
    lists = [x for x in by_query.values() if len(x) >= _LEAST_CANDIDATES] or [everything]
    figures = []
    if len(samples) >= _LEAST_CANDIDATES:
        kept = [_kept_in_top((scores[0][x], scores[1][x]), len(x)) for x in lists]
        description = f"overlap of the best candidates, in {len(lists)} ranking(s)"
        figures.append(TaskFigure(_OVERLAP, description, None, _share(torch.cat(kept))))
    if samples[0].label is not None:
        figures += _order_accuracy(scores, _numeric_labels(samples))
    return figures


def logit_figures(
    logits: list[Both], samples: Sequence[Sample], pretrained: Pretrained
) -> list[TaskFigure]:
    """Returns the figures of a reranker or a classifier, from each sample's row of logits."""
    before, after = (torch.cat(rows) for rows in zip(*logits, strict=True))
    if before.shape[1] == 1:
        return ranker_figures((before[:, 0], after[:, 0]), samples)
    if samples[0].label is None:
        return []
    classes = _class_indices(samples, pretrained.model.config.id2label)
    are_right = [x.argmax(1) == classes for x in (before, after)]
    return _accuracy(f"accuracy on {len(classes)} labels", are_right)


def _stacked(embeddings: Embeddings) -> Both | None:
    """Stacks the first kind of vectors, or returns None if the model gives one for each token."""
    before, after = next(iter(embeddings.values()))
    return (torch.stack(before), torch.stack(after)) if before[0].dim() == 1 else None


def _similarities(vectors: Tensor) -> Tensor:
    unit = functional.normalize(vectors.float(), dim=1)
    return (unit @ unit.T).fill_diagonal_(-torch.inf)


def embedder_figures(
    embeddings: Embeddings, samples: Sequence[Sample], embed: Embed
) -> list[TaskFigure]:
    """Returns an embedder's figures: each sample ranks the others by its first text's vector."""
    vectors = _stacked(embeddings)
    if vectors is None:
        return []
    others = len(samples) - 1
    figures = []
    similarities = _similarities(vectors[0]), _similarities(vectors[1])
    if others >= _LEAST_CANDIDATES:
        description = f"overlap of each sample's {min(_TOP, others // 2)} nearest others"
        figures.append(
            TaskFigure(_OVERLAP, description, None, _share(_kept_in_top(similarities, others)))
        )
    if samples[0].label is None or not others:
        return figures
    if _are_pairs(samples) and (second := _stacked(embed([x.texts[1] for x in samples]))):
        before, after = map(functional.cosine_similarity, vectors, second)
        return figures + _order_accuracy((before, after), _numeric_labels(samples))
    numbers = {label: index for index, label in enumerate({sample.label for sample in samples})}
    classes = torch.tensor([numbers[sample.label] for sample in samples])
    are_right = [classes[x.argmax(1)] == classes for x in similarities]
    return figures + _accuracy("samples whose nearest other one has their label", are_right)


def check_labels(pretrained: Pretrained, inputs: Inputs) -> None:
    """Refuses labels that the model cannot be scored on, before the slow work."""
    if pretrained.embeds:
        if _are_pairs(inputs.samples):
            _numeric_labels(inputs.samples)
        return
    with torch.no_grad():
        logits = named_tensors(inputs.calls[0].run(pretrained.model)).get("logits")
    count = logits.shape[1] if logits is not None and logits.dim() == 2 else None
    if count == 1:
        _numeric_labels(inputs.samples)
    elif count and pretrained.has_classes:
        _class_indices(inputs.samples, pretrained.model.config.id2label)
    else:
        raise GraphQuantError(
            "--label-column is for a model that puts a text in one class, for a reranker, or for "
            f"a sentence embedder with -o FOLDER/; this is a {type(pretrained.model).__name__}"
        )
