"""Observers for calibration. docs/numerics.md describes them."""

from graph_quant.quant.observers import (
    MinMaxDynamicQuantObserver,
    MinMaxObserver,
    MovingAverageMinMaxObserver,
)

__all__ = ["MinMaxDynamicQuantObserver", "MinMaxObserver", "MovingAverageMinMaxObserver"]
