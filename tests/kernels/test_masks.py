import gc
import math
import weakref

import pytest
import torch

from distfuse.kernels.masks import Mask

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def listed(mask, *, causal=False, transposed=False):
    """For each strip of 32 rows, its tiles' indices and whether each is partial."""
    tiles = Mask(mask, *mask.shape[2:], causal).tiles(32, 32, transposed=transposed)
    return [[divmod(entry, 2) for entry in row[1 : 1 + row[0]]] for row in tiles.entries[0, 0].tolist()]


def ones(size=80):
    return torch.ones(1, 1, size, size, dtype=torch.bool, device=DEVICE)


@pytest.mark.parametrize("hidden", [None, -math.inf, torch.finfo(torch.float16).min])
def test_empty_tiles_are_left_out_and_full_ones_marked(hidden):
    mask = ones().tril()
    mask[..., 64:, :32] = False
    if hidden is not None:
        mask = torch.zeros_like(mask, dtype=torch.float16).masked_fill(~mask, hidden)
    assert listed(mask) == [[(0, 1)], [(0, 0), (1, 1)], [(1, 0), (2, 1)]]
    assert listed(mask, transposed=True) == [[(0, 1), (1, 0)], [(1, 1), (2, 1)], [(2, 1)]]


def test_the_causal_flag_counts_as_part_of_the_mask():
    for transposed in (False, True):
        assert listed(ones(), causal=True, transposed=transposed) == listed(ones().tril(), transposed=transposed)


def test_a_hidden_strip_lists_one_partial_tile():
    assert listed(~ones(64)) == [[(0, 1)], [(0, 1)]]


def test_views_of_one_mask_share_a_summary_until_it_is_written():
    mask = ones(32)
    first = Mask(mask, 32, 32, False).tiles(32, 32, transposed=False)
    assert Mask(mask[..., :32], 32, 32, False).tiles(32, 32, transposed=False) is first
    assert listed(mask) == [[(0, 0)]]
    mask[0, 0, 3, 4] = False
    assert listed(mask) == [[(0, 1)]]


def test_another_tensor_in_the_same_memory_is_summarised_anew():
    mask = ones(32)
    assert listed(mask.data) == [[(0, 0)]]
    mask[0, 0, 3, 4] = False
    assert listed(mask.data) == [[(0, 1)]]


def test_a_mask_without_a_version_is_never_stale():
    with torch.inference_mode():
        mask = ones(32)
        assert listed(mask) == [[(0, 0)]]
        mask[0, 0, 3, 4] = False
        assert listed(mask) == [[(0, 1)]]


def test_a_learned_mask_is_summarised_anew_after_a_fused_step():
    mask = torch.zeros(1, 1, 32, 32, device=DEVICE, requires_grad=True)
    before = Mask(mask, 32, 32, False).bias(torch.float32).padded[..., :32, :32]
    mask.sum().backward()
    torch.optim.SGD([mask], 1.0, fused=True).step()
    assert torch.equal(Mask(mask, 32, 32, False).bias(torch.float32).padded[..., :32, :32], before - 1)


def test_a_summary_dies_with_its_mask():
    mask = ones(32).float()
    summary = weakref.ref(Mask(mask, 32, 32, False).tiles(32, 32, transposed=False))
    gc.collect()
    assert summary() is not None
    del mask
    gc.collect()
    assert summary() is None
