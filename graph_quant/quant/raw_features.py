"""The test for layers that read raw features, such as a table's columns, and so stay in float.

Such features differ widely in size, or lie far from zero, and 8 bits lose the small ones. With no
data, only the layer's trained parameters show that. docs/accuracy.md has the measurements.
"""

import math

import torch
from torch import Tensor, nn

from graph_quant.formats.base import row_chunks
from graph_quant.quant.table import RAW_FEATURES, LayerWeight, Weight, WeightTable

# The factor by which the noise may grow, if each input is as large as its column is small.
_MOST_NOISE_GROWTH = 8
# A layer that was trained on raw features keeps columns of nearly one size. So less is enough for
# a model's first layer, if it has so few weights that float costs little.
_MOST_NOISE_GROWTH_IF_SMALL = 1.05
_SMALL_LAYER = 2**15
# With fewer outputs, chance alone makes some column tiny.
_ROWS_FOR_A_MEAN = 8
_LEAST_COLUMNS = 8
# A scaler that is folded in leaves the features' means in the bias, in units of their spread.
_MOST_BIAS_SPREAD = 2
# Limits on the inputs' size and on their mean over their spread, as a later BatchNorm shows them.
_MOST_INPUT_RMS = _MOST_OFFSET = 4
# A BatchNorm that is folded in leaves the rows as short as the inputs are large.
_LEAST_ROW_NORM = 1 / 32


def _column_energies(matrix: Tensor) -> Tensor:
    """Returns each nonzero column's sum of squares, with the rows normalized first."""
    total = torch.zeros(matrix.shape[1], dtype=torch.float64, device="cpu")
    for rows in row_chunks(matrix):
        total += nn.functional.normalize(rows.double(), eps=1e-300).square_().sum(0)
    # Nothing reads the input of a column of zeros.
    return total[total > 0]


def _has_uneven_columns(matrix: Tensor, most_growth: float) -> bool:
    """Whether the columns' sizes differ by more than `most_growth` and chance allow."""
    energies = _column_energies(matrix)
    rows = int(matrix.any(1).sum())
    if len(energies) < _LEAST_COLUMNS:
        return False
    if rows < _ROWS_FOR_A_MEAN:
        variance_by_chance = float(torch.polygamma(1, torch.tensor(rows / 2, device="cpu")))
        allowed = variance_by_chance * (2 + 20 / math.sqrt(len(energies)))
        return bool(energies.log().var() > allowed)
    growth_by_chance = 2 / (rows - 2) * (2 + 6 / math.sqrt(len(energies)))
    growth = energies.mean() * energies.reciprocal().mean()
    return bool(growth > most_growth + growth_by_chance)


def _vector_named(tensors: dict[str, Tensor], ending: str, length: int) -> Tensor | None:
    matching = (x for name, x in tensors.items() if name.endswith(ending) and x.shape == (length,))
    vector = next(matching, None)
    return None if vector is None or vector.is_meta else vector.double()


def _has_large_inputs(matrix: Tensor, tensors: dict[str, Tensor], *, is_small: bool) -> bool:
    """Whether the model's first BatchNorm of the layer's width has seen large outputs from it."""
    mean = _vector_named(tensors, "running_mean", len(matrix))
    variance = _vector_named(tensors, "running_var", len(matrix))
    if mean is None or variance is None or not mean.any():
        return False
    if (mean.abs() / variance.sqrt()).nanmedian() > _MOST_OFFSET:
        return True
    input_rms = (mean.square() + variance).sqrt() / matrix.double().norm(dim=1)
    return is_small and bool(input_rms.nanmedian() > _MOST_INPUT_RMS)


def _shows_raw_features(weight: LayerWeight, tensors: dict[str, Tensor], *, is_first: bool) -> bool:
    matrix = weight.matrix()
    is_small = is_first and matrix.numel() <= _SMALL_LAYER
    owner, _, name = weight.source.rpartition("weight")
    bias = _vector_named(tensors, f"{owner}bias{name}", len(matrix))
    return (
        _has_uneven_columns(matrix, _MOST_NOISE_GROWTH_IF_SMALL if is_small else _MOST_NOISE_GROWTH)
        or (bias is not None and len(bias) > 1 and bool(bias.std() > _MOST_BIAS_SPREAD))
        or (is_small and 0 < float(matrix.double().norm(dim=1).median()) < _LEAST_ROW_NORM)
        or (is_first and _has_large_inputs(matrix, tensors, is_small=is_small))
    )


def _is_made_by_another(weight: LayerWeight, weights: list[Weight]) -> bool:
    """Whether another layer gives values of this one's width, alone or as gates or heads."""
    width = weight.form.in_features
    lookups = (x.form.in_features for x in weights if x.is_lookup)
    outputs = [x.form.out_features // max(x.form.taps, 1) for x in weights if x is not weight]
    return width in lookups or any(width * parts in outputs for parts in (1, 2, 3, 4))


@torch.no_grad()
def leave_raw_features_in_float(tensors: dict[str, Tensor], table: WeightTable[Weight]) -> None:
    """Leaves each layer that seems to read raw features in float, unless an override names it.

    `tensors` has the float biases and BatchNorm statistics, by their names in the model.
    """
    weights = table.weights
    reads_features = not any(x.is_lookup or len(x.source_shape) > 3 for x in weights)
    for weight in weights:
        entry = weight.entry
        if not entry or not entry.is_product or entry.is_fitted:
            continue
        # Pixels have one range, and the probe measures what follows them.
        if weight.is_overridden or len(weight.source_shape) > 3 or weight.form.experts:
            continue
        is_first = reads_features and weight is weights[0]
        may_be_raw = is_first or not _is_made_by_another(weight, weights)
        if may_be_raw and _shows_raw_features(weight, tensors, is_first=is_first):
            # A recurrent layer's weights are all quantized or none is.
            for shared in [x.entry for x in weights if x.layer == weight.layer and x.entry]:
                table.leave_in_float(shared, RAW_FEATURES)
