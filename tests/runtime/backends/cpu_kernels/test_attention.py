"""The Attention operator, against ONNX's reference rotation and torch's attention in fp64."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pytest
import torch
from onnx.reference.ops.op_rotary_embedding import rotary_embedding
from torch.nn import functional

BATCH, CONTEXT = 2, 320


class Case(NamedTuple):
    heads: int
    kv_heads: int
    dim: int
    pairs: int
    interleaved: int = 0

    def arrays(self, tokens):
        """Queries, keys and values side by side, and the rotary tables."""
        random, width = np.random.default_rng(0), (self.heads + 2 * self.kv_heads) * self.dim
        packed = random.standard_normal((BATCH, tokens, width), np.float32) * 2
        angles = random.uniform(0, 7, (BATCH, tokens, self.pairs)).astype(np.float32)
        return [packed] * 3 + ([np.cos(angles), np.sin(angles)] if self.pairs else [None] * 2)

    def cache(self):
        """What has not been written is NaN, as another request may have left it."""
        shape = BATCH, self.kv_heads, CONTEXT, self.dim
        return [np.full(shape, np.nan, np.float32)] * 2 + [np.zeros(BATCH, np.int32)]

    def load(self, node, arrays):
        key_at, value_at = self.heads * self.dim, (self.heads + self.kv_heads) * self.dim
        attributes = self._asdict() | {"key_at": key_at, "value_at": value_at}
        del attributes["pairs"]
        return node("Attention", arrays, attributes, outputs=3 if len(arrays) > 5 else 1)

    def expected(self, arrays, is_causal):
        packed, *_, cos, sin = arrays
        by_head = packed.astype(np.float64).reshape(*packed.shape[:2], -1, self.dim).swapaxes(1, 2)
        query, key, value = np.split(by_head, [self.heads, self.heads + self.kv_heads], axis=1)
        if self.pairs:
            form = {"interleaved": self.interleaved, "rotary_embedding_dim": 2 * self.pairs}
            query, key = (rotary_embedding(x, cos, sin, **form) for x in (query, key))
        y = functional.scaled_dot_product_attention(
            *map(torch.from_numpy, (query, key, value)), is_causal=is_causal, enable_gqa=True
        )
        return y.transpose(1, 2).flatten(2).numpy(), key, value


CASES = [Case(9, 3, 64, 32), Case(2, 2, 72, 0), Case(4, 1, 10, 3, 1), Case(40, 1, 24, 5)]
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case)))


@each_case
@pytest.mark.parametrize("tokens", [1, 7, 203])
def test_a_towers_tokens_attend_to_their_whole_item(node, case, tokens):
    arrays = case.arrays(tokens)
    (actual,) = case.load(node, arrays)()
    np.testing.assert_allclose(actual, case.expected(arrays, is_causal=False)[0], atol=5e-5)


@each_case
def test_a_prompt_is_causal_and_fills_the_cache(node, case):
    arrays = case.arrays(300)
    actual, *cache = case.load(node, arrays + case.cache())()
    expected, *rows = case.expected(arrays, is_causal=True)
    np.testing.assert_allclose(actual, expected, atol=5e-5)
    np.testing.assert_allclose(np.array(cache)[..., :300, :], rows, atol=1e-5)
    assert np.isnan(np.array(cache)[..., 300:, :]).all()


@each_case
def test_a_token_has_the_same_bits_however_the_runs_are_cut(node, case):
    arrays, (*cache, lengths) = case.arrays(300), case.cache()
    run = case.load(node, [*arrays, *cache, lengths])
    whole, *filled = run()
    for first, end in pairwise([0, 1, 3, 94, 95, 97, 98, 191, 192, 193, 201, 287, 291, 300]):
        own = [None if x is None else x[:, first:end] for x in arrays]
        part, *cache = run([*own, *cache, lengths + first])
        np.testing.assert_array_equal(part, whole[:, first:end])
    places = np.array([5, 280], np.int32)  # a batch of unlike lengths
    own = [None if x is None else x[np.arange(BATCH), places, None] for x in arrays]
    together = run([*own, *filled, places])[0]
    np.testing.assert_array_equal(together[:, 0], whole[np.arange(BATCH), places])


@pytest.mark.parametrize(("head", "value"), [(9, np.nan), (12, np.nan), (12, np.inf)])
def test_a_bad_key_or_value_reaches_only_the_tokens_that_see_it(node, head, value):
    case = CASES[0]
    arrays = case.arrays(120)
    arrays[0][1, 100, head * case.dim] = value
    is_finite = np.isfinite(case.load(node, arrays + case.cache())()[0]).all(axis=-1)
    assert is_finite.tolist() == [[True] * 120, [True] * 100 + [False] * 20]


@pytest.mark.parametrize(
    ("place", "change", "message"),
    [
        (7, lambda lengths: lengths + CONTEXT - 3, "cache is full"),
        (7, lambda lengths: lengths - 1, "cache is full"),
        (7, lambda lengths: lengths[:1], "one length"),
        (6, lambda values: values[:, :, :9], "cache does not fit"),
        (4, lambda sin: sin[:1], "rotary tables"),
        (2, lambda values: values[..., 1:], "do not fit the heads"),
    ],
)
def test_inputs_that_do_not_fit_are_an_error(node, place, change, message):
    arrays = CASES[0].arrays(4) + CASES[0].cache()
    arrays[place] = change(arrays[place])
    with pytest.raises(Exception, match=message):
        CASES[0].load(node, arrays)()
