"""Rows that a sort moves are gathered, both ways."""

import pytest
import torch

from tests.support import DEVICE, assert_as_eager, leaf


def by_inverse(rows, order):
    inverse = torch.empty_like(order)
    inverse[order] = torch.arange(len(order), device=order.device)
    return rows[inverse]


def by_writing(rows, order):
    return torch.empty_like(rows).index_put_((order,), rows)


def routed(unsort, tokens_of=lambda order: order // 3):
    def mixture(x):
        keys, shares = x[:, :3].detach(), x[:, 3:6].cos()
        order = keys.flatten().sort().indices
        rows = (x[tokens_of(order)] * keys.flatten()[order, None]).sin() * shares.flatten()[order, None]
        return unsort(rows, order).view(len(x), 3, -1).sum(1)

    return mixture


def scatters_rows(function, *lengths):
    explained = assert_as_eager(function, *(lambda n=n: [leaf(n, 8)] for n in lengths))
    lines = explained.graphs[-1].stages["routing fused"].splitlines()
    return any(" = scatter(" in line and line.endswith(", 8]") for line in lines)


@pytest.mark.parametrize("unsort", [by_inverse, by_writing])
def test_dispatch_and_combination_scatter_no_rows(kernels, unsort):
    assert not scatters_rows(routed(unsort), 5)


@pytest.mark.parametrize("unsort", [by_inverse, by_writing])
@pytest.mark.long
def test_nor_do_they_as_the_number_of_tokens_varies(kernels, unsort):
    assert not scatters_rows(routed(unsort), 5, 7, 12)


@pytest.mark.parametrize("tokens_of", [lambda order: order // 4, lambda order: order % 5, lambda order: order // 3 - 1])
@pytest.mark.long(but=["<lambda>0"])
def test_other_indices_are_still_scattered(tokens_of):
    assert scatters_rows(routed(by_inverse, tokens_of), 5)


def after_routing(function, *arguments):
    return assert_as_eager(function, *arguments).graphs[-1].stages["routing fused"]


def integers(length, dtype=torch.int64):
    """Some lie outside 0 to 5."""
    return (torch.arange(length, device=DEVICE) * 7 % 11 - 2).to(dtype)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16], ids=str)
@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.long(but=["False-torch.int16"])
def test_integers_are_sorted_before_they_are_widened(dtype, descending):
    def sort(x):
        keys, order = x.long().view(-1).sort(descending=descending)
        return keys, x.view(-1)[order]

    text = after_routing(sort, lambda: [integers(24, dtype).view(6, 4)])
    assert f"results=({str(dtype).removeprefix('torch.')}[24], int64[24])" in text


def ends(keys, bins=6, least=0, most=5):
    return torch.histc(keys.float(), bins, least, most).cumsum(0, dtype=torch.int32)


def test_the_ends_of_groups_are_counted_without_a_histogram(kernels):
    assert "aten.histc" not in after_routing(ends, lambda: [integers(40)], lambda: [integers(23)])


@pytest.mark.long
@pytest.mark.parametrize(
    "other",
    [lambda x: ends(x + 0.5), lambda x: ends(x, bins=3), lambda x: ends(x, 6, 1, 6), lambda x: ends(x, 1, 0, 0)],
)
def test_other_histograms_stay(other):
    assert "aten.histc" in after_routing(other, lambda: [integers(40)])
