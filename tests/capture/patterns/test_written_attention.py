import math

import pytest
import torch
import torch.nn.functional as F

import distfuse

LEAST = torch.finfo(torch.float32).min


def operands(length=6, groups=4, fill=LEAST):
    """The first row of the first sequence sees no key."""
    torch.manual_seed(length)
    q, k, v = (torch.randn(2, heads, length, 8, requires_grad=True) for heads in (4, groups, groups))
    hidden = torch.ones(2, 1, length, length, dtype=torch.bool).triu(1)
    hidden[0, :, :, 0] = True
    return q, k, v, torch.zeros(hidden.shape).masked_fill(hidden, fill)


def repeated(x):
    return x[:, :, None].expand(-1, -1, 2, -1, -1).reshape(len(x), -1, *x.shape[2:])


def in_place(q, k, v, mask):
    scores = q @ k.mT
    scores /= 3
    scores += mask
    return scores.softmax(3) @ v


def with_sizes_read(q, k, v, mask):
    scores = q @ k.mT
    return ((scores + mask[..., : scores.size(-1)]).softmax(-1) @ v).view(-1, scores.shape[2], 8)


def with_weights_returned(q, k, v, mask):
    weights = (q @ k.mT + mask).softmax(-1)
    return weights @ v, weights


def with_mask_overwritten(q, k, v, mask):
    mask = mask.clone()
    weights = (q @ k.mT + mask).softmax(-1)
    mask.zero_()
    return weights @ v + mask[..., :1]


def causal(q):
    return torch.ones(q.shape[2], q.shape[2], dtype=torch.bool, device=q.device).tril()


def seen(mask):
    return mask[:, :, -1:] == 0


def filled_twice(first, second, between=lambda scores: scores):
    def attention(q, k, v, mask):
        scores = between((q @ k.mT).masked_fill(~causal(q), first))
        return scores.masked_fill(~seen(mask), second).softmax(-1) @ v

    return attention


def summed(first, second, arrange=lambda *given: given):
    def attention(q, k, v, mask):
        q, k, v = arrange(q, k, v)
        scores = torch.einsum(first, q, k) * 0.3
        return torch.einsum(second, (scores + (mask if scores.dim() == 4 else mask[:, 0])).softmax(-1), v)

    return attention


def length_first(*given):
    return [x.transpose(1, 2).contiguous() for x in given]


def alibi(q):
    return torch.arange(q.shape[2], device=q.device) / torch.arange(1, 5, device=q.device)[:, None, None]


def as_in_bloom(q, k, v, mask):
    rows, heads, length, _ = q.shape
    scores = alibi(q).repeat(rows, 1, 1).baddbmm(batch1=q.flatten(0, 1), batch2=k.flatten(0, 1).mT, beta=2, alpha=0.3)
    weights = (scores.view(rows, heads, length, -1) + mask).softmax(-1)
    return torch.bmm(weights.view(rows * heads, length, -1), v.flatten(0, 1)).view(-1)


def with_sinks(q, k, v, mask):
    sinks = v[0, :, 0, 0].reshape(1, -1, 1, 1).expand(len(q), -1, q.shape[2], -1)
    scores = torch.cat([q @ k.mT * 0.3 + mask, sinks], dim=-1)
    return (scores - scores.max(dim=-1, keepdim=True).values).softmax(-1)[..., :-1] @ v


def gated(gate):
    def attention(q, k, v, mask):
        scores = q @ k.mT * 0.3 + mask
        return (scores.softmax(-1) @ v) * gate(scores, v[0, :, :1, 0])

    return attention


MODIFIED = {
    "sinks as a gate": gated(lambda scores, sinks: (scores.logsumexp(-1) - sinks).float().sigmoid().unsqueeze(-1)),
    "sinks as a gate that keeps its dimension": gated(
        lambda scores, sinks: torch.sigmoid(torch.logsumexp(scores, 3, keepdim=True) - sinks[..., None])
    ),
    "soft cap": lambda q, k, v, mask: ((q @ k.mT * 0.3 / 2).tanh() * 2 + mask).softmax(-1) @ v,
    "sinks": with_sinks,
    "sinks and a fill": lambda q, k, v, mask: (
        torch.cat([(q @ k.mT).masked_fill(mask < 0, -1e9), q[..., :1]], 3).softmax(3)[:, :, :, :-1] @ v
    ),
    "learnt bias": lambda q, k, v, mask: (q @ k.mT + v[:1, :, :, :1] * v[:1, :, None, :, 1] + mask).softmax(-1) @ v,
    "learnt bias that hides": lambda q, k, v, mask: (q @ k.mT + (v[:, :, None, :, 0] + mask)).softmax(-1) @ v,
    "bloom": as_in_bloom,
    "alibi and a fill": lambda q, k, v, mask: (q @ k.mT + alibi(q)).masked_fill(mask < 0, LEAST).softmax(-1) @ v,
    "alibi scaled": lambda q, k, v, mask: ((q @ k.mT + alibi(q)) * 0.3 + mask).softmax(-1) @ v,
}
FUSED = {
    "masks joined": lambda q, k, v, mask: (q @ k.mT).masked_fill(~(causal(q) & seen(mask)), -1e9).softmax(-1) @ v,
    "kept where": lambda q, k, v, mask: torch.where(mask == 0, q @ k.mT, LEAST).softmax(-1) @ v,
    "hidden where": lambda q, k, v, mask: torch.where(mask < 0, -1e9, q @ k.mT).softmax(-1) @ v,
    "where as a method": lambda q, k, v, mask: (q @ k.mT + mask / 2).where(causal(q), -math.inf).softmax(-1) @ v,
    "two fills": filled_twice(-1e9, -1e9),
    "einsum": summed("bhqd,bhkd->bhqk", "bhqk,bhkd->bhqd"),
    "einsum with dots": summed("... i d, ... j d -> ... i j", "...ij,...jd->...id"),
    "einsum with length first": summed("bqhd,bkhd->bhqk", "bhqk,bkhd->bqhd", length_first),
    "einsum on turned operands": summed("bhdq,bhdk->bhqk", "bhqk,bhdk->bhqd", lambda *given: [x.mT for x in given]),
    "einsum of one head": summed("bqd,bkd->bqk", "bqk,bkd->bqd", lambda *given: [x[:, 0] for x in given]),
    "scaled query": lambda q, k, v, mask: torch.softmax((q * 0.3) @ k.permute(0, 1, 3, 2), -1) @ v,
    "two biases": lambda q, k, v, mask: (mask + 0.5 * (q @ k.mT) + q.detach()[..., :1]).softmax(-1) @ v,
    "finite fill": lambda q, k, v, mask: (q @ k.mT).masked_fill(mask < 0, -1e9).softmax(-1) @ v,
    "infinite fill": lambda q, k, v, mask: (q @ k.mT).masked_fill(mask[1, 0] < 0, -math.inf).softmax(-1) @ v,
    "one head": lambda q, k, v, mask: (q[:, 0].bmm(k[:, 0].mT) + mask[:, 0]).softmax(2).bmm(v[:, 0]),
    "shared keys": lambda q, k, v, mask: (q @ k[:, :1].mT + mask).softmax(-1) @ v[:, :1, :, :4],
    "dropout off": lambda q, k, v, mask: F.dropout((q @ k.mT).softmax(-1), 0.5, training=False) @ v,
    "in place": in_place,
    "scaled after masking": lambda q, k, v, mask: ((q @ k.mT + mask.clamp(min=-2)) / 2).softmax(-1) @ v,
    "heads split off": lambda q, k, v, mask: q[0].bmm(k[0].mT).view(2, 2, 6, 6).softmax(-1) @ v[:, :2],
    "nothing added": lambda q, k, v, mask: torch.baddbmm(mask[0], q[0], k[0].mT, beta=0).softmax(-1) @ v[0],
    "shifted": lambda q, k, v, mask: ((x := q @ k.mT) - x.amax(-1, keepdim=True).detach()).softmax(-1) @ v,
}
DECLINED = {
    "not over the keys": lambda q, k, v, mask: (q @ k.mT).softmax(-2) @ v,
    "positive number": lambda q, k, v, mask: (q @ k.mT * -1).softmax(-1) @ v,
    "may not hide": lambda q, k, v, mask: (q @ k.mT).masked_fill(mask < 0, -1.0).softmax(-1) @ v,
    "pass through div": lambda q, k, v, mask: (2 / (q.abs() @ k.abs().mT)).softmax(-1) @ v,
    "pass through add": lambda q, k, v, mask: torch.add(q @ k.mT, mask.clamp(min=-2), alpha=3).softmax(-1) @ v,
    "precision": lambda q, k, v, mask: (q @ k.mT).softmax(-1, dtype=torch.float64).float() @ v,
    "broadcast": lambda q, k, v, mask: (q @ k[:1].mT).softmax(-1) @ v,
    "pass through where": lambda q, k, v, mask: torch.where(mask < 0, v[..., :6], q @ k.mT).softmax(-1) @ v,
    "set to 0": lambda q, k, v, mask: torch.where(mask < 0, 0, q @ k.mT).softmax(-1) @ v,
    "different numbers": filled_twice(-1e9, -2e9),
    "pass through masked_fill": filled_twice(-1e9, -1e9, lambda scores: scores.bfloat16().float()),
    "not laid out": summed("bhqd,bhkd->bhqk", "bhkq,bhkd->bhqd"),
    "[batch..., queries, keys]": lambda q, k, v, mask: torch.einsum(
        "bqhk,bhkd->bqhd", torch.einsum("bhqd,bhkd->bqhk", q, k).softmax(-1), v
    ),
    "unknown form of einsum": summed("bhqd,bhkd->bhkq", "bhqk,bhkd->bhqd"),
    "first product is an unknown form": summed("bhqd,bhke->bhqk", "bhqk,bhkd->bhqd"),
    "second product is an unknown form": summed("bhqd,bhkd->bhqk", "bhqk,bhqd->bhqd"),
    "operands are broadcast": summed("bhqd,bhkd->bhqk", "bhqk,bhkd->bhqd", lambda q, k, v: (q, k[..., :1], v)),
    "scores are reshaped": lambda q, k, v, mask: (q @ k.mT).view(2, 2, 12, 6).softmax(-1) @ v[:, :2],
    "weights are reshaped": lambda q, k, v, mask: (q @ k.mT).softmax(-1).view(2, 2, 12, 6) @ v[:, :2],
    "pass through tanh": lambda q, k, v, mask: (q @ k.mT + mask).tanh().softmax(-1) @ v,
    "cap is over": lambda q, k, v, mask: ((q @ k.mT / 1e6).tanh() * 1e6).softmax(-1) @ v,
    "not those of its keys": lambda q, k, v, mask: (q @ k.mT).softmax(-1)[..., :-1] @ v[:, :, 1:],
    "far from their product": lambda q, k, v, mask: torch.cat([v[..., :1], q @ k.mT], -1).softmax(-1)[..., :-1] @ v,
    "pass through sub": lambda q, k, v, mask: ((x := q @ k.mT) - x.amax(-2, keepdim=True)).softmax(-1) @ v,
    "scores are used elsewhere": gated(lambda scores, sinks: (sinks - scores.logsumexp(-1)).sigmoid()[..., None]),
    "weights or scores are used": gated(lambda scores, sinks: (scores.logsumexp(-2) - sinks).sigmoid()[..., None]),
    "changes its precision": lambda q, k, v, mask: ((q @ k.mT).softmax(-1).bfloat16() @ v.bfloat16()).float(),
    "used elsewhere": with_weights_returned,
    "written in place": with_mask_overwritten,
}


def test_repeated_heads_are_not_copied_and_hidden_rows_attend_evenly(compiled_like_eager):
    def attention(q, k, v, mask):
        scores = torch.matmul(q, repeated(k).transpose(2, 3)) * 0.25 + mask
        weights = F.dropout(F.softmax(scores, dim=-1, dtype=torch.float32).to(q.dtype), p=0.0, training=True)
        return torch.matmul(weights, repeated(v))

    graph, _ = compiled_like_eager(attention, operands(groups=2))
    (line,) = (line for line in graph.splitlines() if "= attention_backward(" in line)
    assert "matmul(" not in graph and line.count("float32[2, 2, 6, 8]") == 2


@pytest.mark.parametrize("spelling", FUSED)
def test_other_spellings_are_fused(compiled_like_eager, spelling):
    graph, declined = compiled_like_eager(FUSED[spelling], operands())
    assert "= attention(" in graph and "matmul(" not in graph and not declined


@pytest.mark.parametrize("name", MODIFIED)
def test_functions_of_the_scores_are_fused(compiled_like_eager, name):
    graph, declined = compiled_like_eager(MODIFIED[name], operands())
    assert "= modified_attention(" in graph and "matmul(" not in graph and not declined


@pytest.mark.parametrize("name", ["sinks", "bloom", "learnt bias"])
@pytest.mark.long
def test_functions_of_the_scores_are_fused_as_lengths_vary(compiled_like_eager, name):
    graph, declined = compiled_like_eager(MODIFIED[name], operands(5), operands(7), operands(9))
    assert "= modified_attention(" in graph and "matmul(" not in graph and not declined


def test_lengths_may_vary_and_be_read_from_the_scores(compiled_like_eager):
    graph, _ = compiled_like_eager(with_sizes_read, operands(6), operands(7), operands(9))
    assert "'varying': True" in graph and "matmul(" not in graph


@pytest.mark.parametrize("reason", DECLINED)
def test_a_near_miss_is_left_as_written_with_its_reason(compiled_like_eager, reason):
    graph, declined = compiled_like_eager(DECLINED[reason], operands())
    assert "attention(" not in graph and reason in declined


ORDINARY = {
    "a router": lambda q, k, v, mask: (q @ k[0, 0].T).softmax(-1) @ v[0, 0],
    "a mixture": lambda q, k, v, mask: torch.einsum("bhqe,bhed->bhqd", F.linear(q @ k.mT @ v, k[0, 0]).softmax(-1), v),
    "a classifier": lambda q, k, v, mask: (q @ k.mT @ v).softmax(-1),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_softmax_gets_no_note(compiled_like_eager, name):
    assert "attention" not in compiled_like_eager(ORDINARY[name], operands())[1]


@pytest.mark.parametrize("spelling", ["two fills", "einsum with length first"])
def test_other_spellings_keep_their_strides_as_lengths_vary(compiled_like_eager, spelling):
    def viewed(*given):
        out = FUSED[spelling](*given)
        return (out.transpose(1, 2) if "length" in spelling else out).view(-1)

    assert "= attention(" in compiled_like_eager(viewed, operands(4), operands(7), operands(9))[0]


@pytest.mark.parametrize("is_written", [True, False])
def test_dropout_hides_its_share_of_the_weights_and_the_same_ones_in_backward(is_written):
    def attention(q, v):
        if is_written:
            return F.dropout((q @ q.mT).softmax(-1), 0.25) @ v
        return F.scaled_dot_product_attention(q, q, v, dropout_p=0.25)

    torch.manual_seed(0)
    compiled, q, v = distfuse.jit(attention, strict=True), torch.zeros(2, 3, 48, 48), torch.eye(48).repeat(2, 3, 1, 1)
    weights = compiled(q, v.requires_grad_())
    assert abs((weights == 0).float().mean() - 0.25) < 0.02 and torch.allclose(
        weights[weights != 0], torch.tensor(1 / 36)
    )
    torch.testing.assert_close(torch.autograd.grad(weights, v, v.detach())[0], weights.mT)
    assert not torch.equal(compiled(q, v), weights)
    assert "= modified_attention(" in distfuse.explain(compiled).graphs[0].stages["lowered"]


def test_a_row_hidden_by_infinities_gives_zeros_as_in_torchs_own_attention(compiled_like_eager):
    def written(q, k, v, mask):
        return (q @ k.mT / math.sqrt(8) + mask).softmax(-1) @ v

    compiled_like_eager(written, operands(fill=-math.inf), eager=F.scaled_dot_product_attention)


def test_scores_in_float32_of_half_precision_operands_are_fused(compiled_like_eager):
    def written(q, k, v, mask):
        k, v = repeated(k), repeated(v)
        with torch.autocast(q.device.type, enabled=False):
            scores = q.float() @ k.float().transpose(2, 3) * 0.3
        return (scores + mask).softmax(-1).to(v.dtype) @ v

    *halves, mask = operands(groups=2)
    graph, declined = compiled_like_eager(written, [*(x.bfloat16() for x in halves), mask], tolerance=3e-2)
    (line,) = (line for line in graph.splitlines() if "= attention_backward(" in line)
    assert not declined and line.count("bfloat16[2, 2, 6, 8]") == 2


def test_a_float32_mask_stays_finite_under_autocast(compiled_like_eager):
    def written(q, k, v, mask):
        with torch.autocast(q.device.type, torch.bfloat16):
            return (q @ k.mT / 8 + mask).softmax(-1) @ v

    graph, _ = compiled_like_eager(written, operands(), tolerance=3e-2)
    assert "= attention(" in graph
