"""The Scores and CosSin operators, against transformers' penalty and fp64."""

import numpy as np
import pytest
import torch
from onnx_ir import DataType
from transformers import RepetitionPenaltyLogitsProcessor

TYPES = DataType.FLOAT, DataType.FLOAT, DataType.INT32, DataType.FLOAT, DataType.BOOL
SLOTS = np.array([1, 0, 1, 1, 0], np.int32)


def scored(node, raw, penalties, candidates, slots=SLOTS):
    return node("Scores", [raw, penalties, slots], {"candidates": candidates}, types=TYPES)()


@pytest.mark.parametrize(("size", "candidates"), [(3, 3), (70, 64), (92553, 64)])
def test_scores_equal_torchs(node, size, candidates):
    random = np.random.default_rng(0)
    raw = (random.standard_normal((5, size), np.float32) * 9 - 20).round(1)  # with ties
    seen, penalties = random.integers(0, size, (2, size // 2)), np.ones((2, size), np.float32)
    np.put_along_axis(penalties, seen, 1.25, axis=1)
    expected = RepetitionPenaltyLogitsProcessor(1.25)(torch.tensor(seen[SLOTS]), torch.tensor(raw))
    best, ids = expected.sort(descending=True, stable=True)
    *exact, log_sum_exp, finite = scored(node, raw, penalties, candidates)
    np.testing.assert_equal(
        exact, [x.numpy() for x in (expected, best[:, :candidates], ids[:, :candidates])]
    )
    np.testing.assert_allclose(log_sum_exp, expected.double().logsumexp(1), atol=1e-5)
    assert finite.all()


def test_a_row_with_any_bad_logit_is_not_finite(node):
    raw = np.zeros((5, 101), np.float32)
    raw[0], raw[2, 100], raw[3, 7] = np.nan, np.inf, -np.inf
    _, _, ids, _, finite = scored(node, raw, np.ones((2, 101), np.float32), 64)
    assert finite.tolist() == [False, True, False, False, True]
    assert 0 <= ids.min() <= ids.max() <= 100


def test_a_slot_without_penalties_is_an_error(node):
    with pytest.raises(Exception, match="do not fit their penalties"):
        scored(node, np.zeros((5, 9), np.float32), np.ones((1, 9), np.float32), 4)


def test_cos_and_sin_are_exact_at_far_positions(node):
    angles = np.random.default_rng(0).uniform(0, 3e5, (2, 50, 3)).astype(np.float32)
    expected = [function(angles.astype(np.float64)) for function in (np.cos, np.sin)]
    np.testing.assert_allclose(node("CosSin", [angles], {}, outputs=2)(), expected, atol=1e-7)
