"""How far from float a result may be. Each kind of output is judged by the figure that suits it."""

from dataclasses import dataclass

from graph_quant.accuracy.report import OutputRow

_HIDDEN_STATE = "hidden_state"
_VECTORS = ("embedding", "embeds", "pooler_output", _HIDDEN_STATE)


@dataclass(frozen=True)
class Limits:
    """Without a limit of their own, logits and embeddings have the floor too."""

    floor_db: float
    max_kl: float | None
    min_cosine: float | None

    def fault_of(self, row: OutputRow, are_logits_classes: bool) -> str | None:
        """NaN passes no limit."""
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

    def first_fault(self, rows: list[OutputRow], are_logits_classes: bool) -> str | None:
        # Where a model gives logits or an embedding, its hidden states are only a by-product.
        if any("logit" in row.name or "embed" in row.name for row in rows):
            rows = [row for row in rows if _HIDDEN_STATE not in row.name]
        for row in sorted(rows, key=lambda row: row.sqnr_db):
            if fault := self.fault_of(row, are_logits_classes):
                return f"{row.name} {fault}"
        return None


EIGHT_BIT_LIMITS = Limits(floor_db=15, max_kl=0.05, min_cosine=0.98)
FOUR_BIT_LIMITS = Limits(floor_db=10, max_kl=0.4, min_cosine=0.95)
