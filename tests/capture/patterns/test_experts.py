"""torch traces its grouped product in bfloat16 only, so these use small integers, whose products it holds exactly."""

import pytest
import torch
import torch.nn.functional as F


def operands(ends=(3, 3, 8), trained=False):
    torch.manual_seed(0)
    shapes = [(8, 16), (3, 16, 8), (3, 16, 2), (3, 2, 8)]
    tensors = [torch.randint(-1, 2, shape).bfloat16().requires_grad_() for shape in shapes]
    tensors[1].requires_grad_(trained)
    return *tensors, torch.tensor(ends, dtype=torch.int32)


def by_rows(x, weights, ends):
    groups = (torch.arange(len(x), device=x.device)[:, None] >= ends).sum(1)
    return torch.bmm(x[:, None], weights[groups])[:, 0]


def adapted(product, transposed=False):
    def function(x, weights, left, right, ends):
        if transposed:
            total = torch.baddbmm(weights.mT.contiguous(), right.mT, left.mT, alpha=2).transpose(-2, -1)
        else:
            total = torch.baddbmm(torch.baddbmm(weights, left, right, alpha=3), left, -right)
        return product(x, total, ends).float().square().sum()

    return function


def grouped(x, weights, ends):
    return F.grouped_mm(x, weights, offs=ends)


@pytest.mark.parametrize(("transposed", "trained"), [(False, True), (True, False)])
def test_adapters_reach_the_tokens_however_they_are_routed(compiled_like_eager, transposed, trained):
    def scaled(product):
        return lambda *args: (adapted(product, transposed)(*args) / 64).expand(2)

    routings = [operands(ends, trained) for ends in [(3, 3, 8), (0, 0, 8), (8, 8, 8)]]
    graph, _ = compiled_like_eager(scaled(grouped), *routings, eager=scaled(by_rows), tolerance=5e-2)
    assert " matmul(" not in graph and graph.count("= grouped_outer(") == (2 if transposed else 5)


def test_a_sum_that_is_written_to_is_formed(compiled_like_eager):
    def doubled(product):
        def function(x, weights, left, right, ends):
            total = torch.baddbmm(weights, left, right)
            total[0].mul_(2)
            return product(x, total, ends).float() / 8

        return function

    _, declined = compiled_like_eager(doubled(grouped), operands(), eager=doubled(by_rows), tolerance=5e-2)
    assert "written in place" in declined


@pytest.mark.parametrize("routes", [True, False])
def test_top_k_is_fused_only_where_it_routes_and_ranks_nan_first(compiled_like_eager, routes):
    def router(scores, x, weights):
        best, chosen = scores.topk(3)
        marks = torch.zeros_like(scores)
        marks.scatter_(1, chosen, 1)
        # The last row has ties, of which any may win, but none twice.
        ends = marks[:2, :3].sum(0).cumsum(0).clamp(max=2).int() * 4
        out = grouped(x, weights, ends) if routes else ends
        return best.nan_to_num(7, 8, -9), marks.sum(1), chosen[:2], out

    scores = torch.tensor([[1, 5, 2, 4, 3], [0, torch.nan, torch.inf, -1, 2], [-torch.inf] * 4 + [1]])
    x, weights = (tensor.detach() for tensor in operands()[:2])
    graph, _ = compiled_like_eager(router, [scores.requires_grad_(), x, weights])
    assert ("topk" in graph, "scatter(" in graph) == (not routes, not routes)
