"""What the `quantize` command found, for people and for scripts."""

import json
from dataclasses import dataclass, field

import torch

from graph_quant.accuracy.report import LayerRow, OutputRow, plain_row
from graph_quant.cli.checking import Check
from graph_quant.record import Summary

_HIDDEN_STATE = "hidden_state"
_VECTORS = ("embedding", "embeds", "pooler_output", _HIDDEN_STATE)


@dataclass(frozen=True)
class Limits:
    """The limits of a result. Logits and embeddings have the floor if they have no limit."""

    floor_db: float
    max_kl: float | None
    min_cosine: float | None

    def _fault_of(self, row: OutputRow, *, are_logits_classes: bool) -> str | None:
        """Says how an output misses its limit, if it does. NaN passes no limit."""
        is_distribution = are_logits_classes and "logit" in row.name
        if self.max_kl is not None and is_distribution and row.kl is not None:
            fault = f"has KL {row.kl:.2g} from float, over the limit of {self.max_kl:g}"
            return None if row.kl <= self.max_kl else f"{fault} (--max-kl)"
        if self.min_cosine is not None and any(word in row.name for word in _VECTORS):
            fault = (
                f"has cosine {row.cosine:.4f} with float, under the limit of {self.min_cosine:g}"
            )
            return None if row.cosine >= self.min_cosine else f"{fault} (--min-cosine)"
        fault = f"is at {row.sqnr_db:.1f} dB against float, under the floor of {self.floor_db:g} dB"
        return None if row.sqnr_db >= self.floor_db else f"{fault} (--floor)"

    def first_fault(self, rows: list[OutputRow], *, are_logits_classes: bool) -> str | None:
        # Where a model gives logits or an embedding, its hidden states are only a by-product.
        if any("logit" in row.name or "embed" in row.name for row in rows):
            rows = [row for row in rows if _HIDDEN_STATE not in row.name]
        for row in sorted(rows, key=lambda row: row.sqnr_db):
            if fault := self._fault_of(row, are_logits_classes=are_logits_classes):
                return f"{row.name} {fault}"
        return None


EIGHT_BIT_LIMITS = Limits(floor_db=15, max_kl=0.05, min_cosine=0.98)
FOUR_BIT_LIMITS = Limits(floor_db=10, max_kl=0.4, min_cosine=0.95)


def _describe(row: OutputRow) -> str:
    figures = [f"{row.sqnr_db:.1f} dB SQNR", f"cosine {row.cosine:.5f}"]
    if row.top1_agreement is not None:
        figures.append(f"top-1 agreement {row.top1_agreement:.1%}")
    if row.kl is not None:
        figures.append(f"KL {row.kl:.2g}")
    return f"  {row.name}: {', '.join(figures)}"


@dataclass
class Result:
    output: str
    record: Summary
    check: Check
    limits: Limits
    is_noise: bool
    float_bytes: int
    saved_bytes: int
    # Only where the layers were measured, and then with the worst first.
    layers: list[LayerRow] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    error: str | None = None

    def __str__(self) -> str:
        before, after = self.float_bytes, self.saved_bytes
        share = f" ({after / before:.0%})" if before else ""
        kind = " of noise" if self.is_noise else ""
        slow, fast = self.check.seconds.values()
        lines = [
            str(self.record),
            f"size: {before / 1e6:.2f} MB before, {after / 1e6:.2f} MB after{share}",
            f"error against float, on {self.check.samples} sample(s){kind}:",
            *map(_describe, self.check.outputs),
            *map(str, self.check.task),
            f"speed-up: {slow / fast:.2f}x ({slow * 1e3:.3g} ms to {fast * 1e3:.3g} ms on the "
            f"first sample, {torch.get_num_threads()} threads)",
            *(f"note: {note}" for note in self.notes),
        ]
        return "\n".join(lines)

    def to_json(self) -> str:
        measured = {row.name: plain_row(row) for row in self.layers}
        layers = [vars(layer) | measured.get(layer.name, {}) for layer in self.record.layers]
        figures = ("name", "kind", "scheme", "reason", "bytes", "own_sqnr_db", "carried_sqnr_db")
        return json.dumps(
            {
                "output": self.output,
                "written": self.error is None,
                "error": self.error,
                **vars(self.limits),
                "samples": self.check.samples,
                "noise": self.is_noise,
                "outputs": [*map(plain_row, self.check.outputs)],
                "task": {x.name: {"before": x.before, "after": x.after} for x in self.check.task},
                "layers": [{name: layer.get(name) for name in figures} for layer in layers],
                "bytes": {"float": self.float_bytes, "saved": self.saved_bytes},
                "seconds": self.check.seconds,
                "config": self.record.config,
                "notes": [*self.notes, *self.record.notes],
            },
            indent=2,
        )
