"""Layouts of random batches, against dense masks and plain loops."""

import numpy as np
import pytest
import torch

from distfuse.capture.packing.layout import SHORTEST_PREFIX, Layout, live_tokens
from distfuse.capture.packing.survey import sight_of, survey
from distfuse.compile.library.attention import attention, attention_backward
from distfuse.kernels.mask_tiles import SPAN_ROWS, as_matrices
from tests.support import DEVICE


def random_batch(seed, rows=5, length=70):
    """Tokens, two masks of [rows, queries, keys], and the wanted positions."""
    rng, at = np.random.default_rng(seed), np.arange(length)
    ids = rng.integers(0, 1000, (rows, length))
    real = (at >= rng.choice([0, 0, 5], (rows, 1))) & (at < rng.integers(1, length + 1, (rows, 1)))
    real &= rng.random((rows, length)) > rng.choice([0, 0.1])
    starts = rng.random((rows, length)) < rng.choice([0, 0, 0.05])
    for row in range(1, rows):
        source, shared = rng.integers(row), rng.choice([0, 10, SHORTEST_PREFIX + 8, length - 9, length])
        for array in (ids, real, starts):
            array[row, :shared] = array[source, :shared]
    distance, segments = at[:, None] - at, starts.cumsum(1)
    mask = real[:, None] & (segments[:, :, None] == segments[:, None]) & ((distance >= 0) | (seed % 7 == 6))
    wanted = rng.random((rows, length)) < rng.choice([0.02, 0.3, 1])
    wanted[0, 0] = True
    return ids, [mask, mask & (abs(distance) < rng.integers(1, 20))][seed % 2 :], wanted


def lay_out(ids, masks, wanted):
    found = survey([torch.from_numpy(x[:, None]).to(DEVICE) for x in masks], [], torch.device(DEVICE))
    sights = [sight_of(summary, len(ids), False) for summary in found]
    keys = [ids, *(x.limit for x in sights)] if all(x.is_causal() for x in sights) else []
    layout = Layout.of(live_tokens(wanted, sights), keys)
    size = layout.tokens // 32 * 32 + 32
    table = torch.from_numpy(layout.table(sights, size))
    places, _, *spans, sources = table.split([size, size, *[SPAN_ROWS * size] * len(sights), ids.size])
    return layout, places.numpy(), [x.view(1, 1, SPAN_ROWS, size) for x in spans], sources.numpy()


def mixed(ids, columns, masks):
    """Stands for a deep model: exact, and changed by any token that is seen wrongly."""
    states = ids * 1009 + columns
    for mask in masks * 12:
        states = (states * 31 + (mask * (states**2 % 65521)[..., None, :]).sum(-1)) % 65521
    return states


def test_a_packed_row_gives_each_wanted_token_what_its_batch_does():
    skipping = sharing = 0
    for seed in range(120):
        ids, masks, wanted = random_batch(seed)
        layout, places, spans, sources = lay_out(ids, masks, wanted)
        want = mixed(ids, np.arange(ids.shape[1]), masks)
        got = mixed(ids.ravel()[places], places % ids.shape[1], [as_matrices(x)[0, 0].numpy() for x in spans])
        assert (got[sources].reshape(ids.shape) == want)[wanted].all(), seed
        assert (ids.ravel()[layout.owners()] == ids.ravel()).all(), seed
        skipping, sharing = skipping + (not layout.live.all()), sharing + (layout.tokens < layout.live.sum())
    assert skipping > 40
    assert sharing > 20


def test_only_what_a_scored_token_depends_on_is_computed():
    at, ids = np.arange(100), np.arange(300).reshape(3, 100)
    ids[2, :50] = ids[0, :50]
    real = np.stack([at < 80, at >= 30, at < 100])
    wanted = np.stack([(at >= 60) & (at < 70), (at >= 29) & (at < 99), at == 55])
    layout, *_ = lay_out(ids, [real[:, None] & (at[:, None] >= at)], wanted)
    assert layout.live.sum(1).tolist() == [70, 70, 56]
    assert layout.tokens == 70 + 70 + 6


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_additive_mask_is_known_unless_it_has_a_bias_or_a_gap(dtype, kernels):
    def sight(mask):
        return sight_of(survey([mask[None, None]], [], mask.device)[0], 1, True)

    mask = torch.full((9, 9), torch.finfo(dtype).min, dtype=dtype, device=DEVICE).triu(1)
    mask[:, :2] = -torch.inf
    assert (sight(mask).first.tolist(), sight(mask).limit.tolist()) == ([[0, 0, *range(2, 9)]], [[0, 0, *[9] * 7]])
    assert [sight(mask).blinds_one_of(np.arange(9)[None] == n) for n in (1, 2)] == [True, False]
    for entry in (-1.0, -1e4, -torch.inf, torch.nan):
        mask[5, 3] = entry
        assert sight(mask) is None, entry


@pytest.mark.parametrize("seed", [2, 3])
def test_attention_kernels_follow_the_spans(seed):
    *_, (spans, *_), _ = lay_out(*random_batch(seed))
    spans, dtype = spans.clone().to(DEVICE), torch.bfloat16 if DEVICE == "cuda" else torch.float32
    q, k, v, grad = (torch.randn(1, heads, spans.shape[3], 16, device=DEVICE).to(dtype) for heads in (2, 1, 1, 2))
    leaves = [x.double().requires_grad_() for x in (q, k, v)]
    want = torch.nn.functional.scaled_dot_product_attention(*leaves, as_matrices(spans), enable_gqa=True)
    options = {"causal": False, "scale": None, "varying": True, "kernels": True}
    out, lse = attention(q, k, v, spans, **options)
    got = out, *attention_backward(grad, q, k, v, out, lse, spans, **options)
    for x, y in zip(got, (want, *torch.autograd.grad(want, leaves, grad.double()))):
        assert (x - y).norm() < (1e-2 if DEVICE == "cuda" else 1e-5) * y.norm()
