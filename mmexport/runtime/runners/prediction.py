"""The decoder's scores for one next token."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from mmexport.runtime.backends.base import Tensor
from mmexport.runtime.utils import Array


@dataclass(frozen=True)
class Prediction:
    """One sequence's next-token scores, after the repetition penalty."""

    top_logits: Array  # descending
    top_ids: Array
    log_sum_exp: float
    finite: bool
    _logits: Tensor | Array
    _row: int

    def logits(self) -> Array:
        """Fetch the whole vocabulary's logits. Call this before the decoder runs again."""
        row = self._logits[self._row]
        return row.read() if isinstance(row, Tensor) else np.array(row)

    def penalising(self, token_ids: Collection[int], penalty: float) -> "Prediction":
        """The scores with the repetition penalty on more tokens, computed as the graph does it."""
        if not token_ids or not self.finite:
            return self
        logits, ids, factor = self.logits(), list(token_ids), np.float32(penalty)
        logits[ids] = np.where(logits[ids] > 0, logits[ids] / factor, logits[ids] * factor)
        best = np.sort(np.argpartition(-logits, len(self.top_ids) - 1)[: len(self.top_ids)])
        best = best[np.argsort(-logits[best], kind="stable")]
        total = float(np.log(np.exp(logits - logits[best[0]]).sum()) + logits[best[0]])
        return Prediction(logits[best], best, total, True, logits[None], 0)


def predictions_of(results: Sequence[Array], logits: Tensor) -> list[Prediction]:
    top_logits, top_ids, totals, finite = results
    return [
        Prediction(top_logits[row], top_ids[row], total, is_finite, logits, row)
        for row, (total, is_finite) in enumerate(zip(totals.tolist(), finite.tolist(), strict=True))
    ]
