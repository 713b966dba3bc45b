"""Programs that look like what a rewrite matches, and are not."""

import copy

import pytest
import torch
import torch.nn.functional as F

import distfuse
from tests.support import DEVICE, assert_as_eager, data, indices, leaf

BF16 = torch.bfloat16


def rows(x):
    return torch.arange(x.shape[0], device=x.device)


# Each takes two tensors of 6 by 8, and 6 indices below 6.
LOCAL = {
    "halves of two tensors": lambda x, y, i: torch.cat([-x[:, 4:], y[:, :4]], 1),
    "halves of a part": lambda x, y, i: torch.cat([-x[:, 3:6], x[:, :3]], 1),
    "halves in their places": lambda x, y, i: torch.cat([-x[:, :4], x[:, 4:]], 1),
    "halves along another dimension": lambda x, y, i: torch.cat([x[3:], x[:3]], 1),
    "padded pieces that overlap": lambda x, y, i: F.pad(x, (7, 0)) + F.pad(y, (0, 7)),
    "pieces padded with ones": lambda x, y, i: F.pad(x, (8, 0), value=1) + F.pad(y, (0, 8)),
    "pieces padded along two dimensions": lambda x, y, i: F.pad(x[:, :4], (4, 0)) + F.pad(y[:3], (0, 0, 0, 3)),
    "a slice across two pieces": lambda x, y, i: torch.cat([x, y], 1)[:, 1:9] * 2,
    "a whole slice backwards": lambda x, y, i: x.flip(1) + y,
    "a round trip through an integer": lambda x, y, i: (x * 4).long().float() + y,
    "a round trip between halves": lambda x, y, i: (x.detach().half().bfloat16().half().float() * 1e4).long(),
    "one over a tensor": lambda x, y, i: torch.ones_like(x) / (x.abs() + 1),
    "a division by three": lambda x, y, i: (x.detach() / 3 * 2**26).long() if DEVICE == "cpu" else x / 3,
    "zero times infinity": lambda x, y, i: (x.detach() / 0) * 0,
    "a scatter to rows in another order": lambda x, y, i: x.index_put((rows(x).flip(0)[:, None], i[:, None]), y[:, :1]),
    "a scatter to some rows": lambda x, y, i: x.scatter(1, i[:4, None], y[:4, :1]),
    "a scatter that adds": lambda x, y, i: x.scatter_add(1, i[:, None], y[:, :1]),
    "products summed over rows": lambda x, y, i: (x.view(6, 8, 1) @ y.view(6, 1, 8)).sum(1),
    "a condition that is constant in part": lambda x, y, i: torch.where(F.pad(i[:, None] > 9, (7, 0), value=1), x, y),
    "a few elements along two dimensions": lambda x, y, i: x[:3, :4].amax((0, 1)) + y[:2, :2].prod(),
    "a constant cast twice": lambda x, y, i: torch.full_like(x, 0.1, dtype=BF16).float().double() * y.double(),
}


@pytest.mark.parametrize("name", LOCAL)
def test_a_local_rule_declines(name, kernels):
    assert_as_eager(LOCAL[name], lambda: (leaf(6, 8), leaf(6, 8), indices(6, 6)))


def outer(x, y):
    return x.view(6, 8, 1) @ y.view(6, 1, 8)


SUMMED = {
    "used elsewhere": lambda x, y: ((p := outer(x, y)).sum(0), p),
    "may change it: truncated": lambda x, y: outer(x, y).long().sum(0),
    "may change it: overflowing": lambda x, y: (
        outer((x.detach() * 0 + 300).to(BF16), (y.detach().sign() * 300).to(BF16)).half().sum(0)
    ),
    "overflow float16": lambda x, y: (
        ((x.detach() * 0 + 150).half().view(3, 8, 2) @ (y.detach() * 0 + 150).half().view(3, 2, 8)).float().sum(0)
    ),
    "larger": lambda x, y: (x.view(3, 2, 8) @ y.view(3, 8, 2)).sum(0),
}


@pytest.mark.parametrize("name", SUMMED)
def test_a_sum_of_products_declines_and_says_why(name):
    (graph,) = assert_as_eager(SUMMED[name], lambda: (leaf(6, 8), leaf(6, 8))).graphs
    assert name.partition(":")[0] in " ".join(graph.declined)


def test_seeds_are_shared_only_among_our_own_draws():
    def draws(x):
        own = [torch.randint(-(2**63), 2**63 - 1, (), device=x.device) for _ in range(2)]
        return *own, F.dropout(x), F.dropout(x)

    torch.manual_seed(0)
    *own, first, second = distfuse.jit(draws, strict=True)(data(200))
    torch.manual_seed(0)
    assert own == list(draws(data(200))[:2]) and not torch.equal(first, second)


def test_only_roundings_that_could_show_are_pinned():
    def pinned(function):
        (graph,) = assert_as_eager(function, lambda: (data(6, 8, dtype=BF16), data(6, 8, dtype=BF16))).graphs
        return graph.stages["rounding pinned"].count("exact=True")

    assert (pinned(lambda x, y: x * y + x), pinned(lambda x, y: x * y + x > y)) == (0, 2)


THIN = {
    "a factor that is a tensor": lambda x, down, up: (x * x[0]) @ down.T,
    "a term instead of a factor": lambda x, down, up: (x + 2) @ down.T,
    "a factor of zero on infinity": lambda x, down, up: (x.detach() / 0 * 0) @ down.T.detach(),
    "a result read across its tiles": lambda x, down, up: (x @ down.T @ up.T).view(-1, 9).relu(),
    "a result read at indices": lambda x, down, up: (x @ down.T @ up.T)[rows(x) // 2] + x,
}


@pytest.mark.parametrize("name", THIN)
def test_a_thin_product_declines(name, kernels):
    shapes = (33, 72), (5, 72), (72, 5)
    assert_as_eager(THIN[name], lambda: [leaf(*shape, dtype=BF16, scale=0.5) for shape in shapes])


class Linears(torch.nn.Module):
    """Two linears on one input, and two products that look like their input's gradient."""

    def __init__(self, combine):
        super().__init__()
        self.a, self.b = (torch.nn.Parameter(data(12, 12), requires_grad=False) for _ in range(2))
        self.combine = combine

    def forward(self, x, g, h):
        return x @ self.a.T, x @ self.b.T, self.combine(g @ self.a, h @ self.b)


SUMS = {
    "a difference": lambda p, q: p - q,
    "a scaled term": lambda p, q: p + 2 * q,
    "a term used twice": lambda p, q: p + q + p,
    "a transposed term": lambda p, q: p + q.T,
    "a term that is also returned": lambda p, q: (p + q, p),
    "truncated terms": lambda p, q: p.long() + q.long(),
}


@pytest.mark.parametrize("name", SUMS)
def test_products_with_merged_weights_merge_only_in_a_plain_sum(name):
    torch.manual_seed(0)
    eager, arguments = Linears(SUMS[name]), [data(12, 12) for _ in range(3)]
    compiled = distfuse.jit(copy.deepcopy(eager), strict=True)
    torch.testing.assert_close(compiled(*arguments), eager(*arguments))
    (graph,) = distfuse.explain(compiled).graphs
    assert "pack(" in graph.stages["forward"] and "not just summed" in " ".join(graph.declined)


class Pair(torch.nn.Module):
    def __init__(self, a, b):
        super().__init__()
        self.a, self.b = torch.nn.Parameter(a), torch.nn.Parameter(b)

    def forward(self, x, y):
        return [z @ weight.to(z.dtype).T for z in (x, y) for weight in (self.a, self.b)]


WEIGHTS = {
    "cannot be moved: transposed": lambda: (data(12, 12), data(12, 12).T),
    "cannot be moved: overlapping": lambda: ((whole := data(18, 12))[:12], whole[6:]),
    "differ in dtype": lambda: (data(12, 12), data(12, 12, dtype=BF16)),
    "already lies beside others": lambda: (data(12, 12), data(12, 12)),
}


@pytest.mark.parametrize("name", WEIGHTS)
def test_linears_whose_weights_cannot_lie_side_by_side_stay_apart(name):
    compiled, arguments = Pair(*WEIGHTS[name]()), (data(9, 12), data(9, 12))
    eager = copy.deepcopy(compiled)
    torch.testing.assert_close(distfuse.jit(compiled, strict=True)(*arguments), eager(*arguments))
    assert name.partition(":")[0] in " ".join(distfuse.explain(compiled).graphs[0].declined)
