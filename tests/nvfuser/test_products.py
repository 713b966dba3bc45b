import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import distfuse
from distfuse import DataType, FusionDefinition

# Few values, so that sizes of 0 and 1, and equal ones, are common.
sizes = st.sampled_from([0, 1, 1, 2, 5, 5])
cases = settings(
    max_examples=40, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)


@cases
@given(st.data(), sizes, sizes, sizes, st.lists(sizes, max_size=3), st.booleans())
def test_matmul_of_every_rank(check, data, m, k, n, batch, static):
    def operand(matrix):
        rank = data.draw(st.integers(1, len(batch) + 2))
        shape = [*(data.draw(st.sampled_from([size, 1])) for size in batch), *matrix][-rank:] if rank > 1 else [k]
        x = torch.randn(shape)
        return x.mT.contiguous().mT if rank > 1 and data.draw(st.booleans()) else x

    check(lambda ops, a, b: ops.matmul(a, b), torch.matmul, operand([m, k]), operand([k, n]), static=static)


@cases
@given(st.lists(sizes, max_size=3), sizes, sizes, st.sampled_from(["vector", "matrix", "bias"]), st.booleans())
def test_linear_of_every_rank(check, batch, k, n, kind, static):
    inputs = [torch.randn(*batch, k), torch.randn(k) if kind == "vector" else torch.randn(n, k)]
    check(lambda ops, *xs: ops.linear(*xs), F.linear, *inputs, *[torch.randn(n)] * (kind == "bias"), static=static)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_bias_is_added_before_the_product_is_rounded(check, dtype, transposed):
    """4096 + 1 is no number of either dtype."""
    x, weight = torch.tensor([64.0, 1.0], dtype=dtype).repeat(2, 3, 1), torch.tensor([[64.0, 1.0], [64.0, -1.0]])
    weight = (weight.T.contiguous().T if transposed else weight).to(dtype)
    want = torch.tensor([1.0, -1.0], dtype=dtype).repeat(2, 3, 1)
    check(lambda ops, *xs: ops.linear(*xs), lambda *_: want, x, weight, torch.full([2], -4096, dtype=dtype))


@pytest.mark.parametrize(
    "shapes",
    [([4], [3, 4], [3]), ([2, 4], [3, 4], []), ([2, 4], [4], []), ([2, 0], [3, 0], [3]), ([2, 4], [5, 3, 4], [5, 3])],
)
def test_a_bias_of_16_bits_fits_every_rank(check, shapes):
    def reference(x, weight, bias):
        y = torch.tensordot(x.float(), weight.float(), ([-1], [-1])) + bias
        return (y.movedim(-2, 0) if weight.dim() == 3 else y).bfloat16()

    check(lambda ops, *xs: ops.linear(*xs), reference, *(torch.randint(-4, 5, s).bfloat16() for s in shapes))


def test_a_weight_with_a_leading_axis_is_several_linears(check):
    inputs = torch.randn(2, 3, 4), torch.randn(5, 6, 4), torch.randn(5, 6)
    check(lambda ops, *xs: ops.linear(*xs), lambda x, w, b: torch.stack(list(map(F.linear, [x] * 5, w, b))), *inputs)


@pytest.mark.parametrize(
    ("batch", "k", "dims"), [((33,), 1, [0]), ((6,), 3, [0, 2]), ((3, 5), 2, [1]), ((3, 5), 1, [0, 1])]
)
def test_a_sum_of_products_is_one_product(check, batch, k, dims):
    inputs = torch.randn(*batch, 16, k), torch.randn(*batch, k, 24)
    fd = check(
        lambda ops, a, b: ops.sum(ops.matmul(a, b), dims), lambda a, b: (a @ b).sum(dims), *inputs, atol=1e-4, rtol=1e-5
    )
    simplified = distfuse.explain(fd).graphs[0].stages["simplified"]
    assert simplified.count("= matmul(") == 1 and simplified.count("= reduce(") == (len(batch) + 1 in dims)


def test_grouped_products(check):
    offsets = torch.tensor([2, 2, 7], dtype=torch.int32)
    spans = [slice(0, 2), slice(2, 2), slice(2, 7)]
    check(
        lambda ops, x, w, offsets: [
            ops.grouped_mm(x, w, offsets),
            ops.grouped_mm(ops.permute(x, [1, 0]), x, offsets),
            ops.grouped_mm(ops.permute(w, [0, 2, 1]), ops.permute(x, [1, 0]), offsets),
        ],
        lambda x, w, _: [
            torch.cat([x[span] @ weight for span, weight in zip(spans, w)]),
            torch.stack([x[span].T @ x[span] for span in spans]),
            torch.cat([x[span] @ weight for span, weight in zip(spans, w)]).T,
        ],
        torch.randn(7, 4),
        torch.randn(3, 4, 5),
        offsets,
    )


def both_passes(ops, q, k, v, grad, p, causal, scale):
    out, lse, seed, offset = ops.sdpfa_fwd(q, k, v, p, causal, scale)
    return [out, *ops.sdpfa_bwd(grad, q, k, v, out, lse, p, causal, seed, offset, scale)]


@pytest.mark.parametrize(("causal", "lead", "groups"), [(False, (2,), 4), (True, (2, 3), 2)])
def test_attention_forward_and_backward(check, causal, lead, groups):
    def reference(q, k, v, grad, p, causal, scale):
        q, k, v = (x.clone().requires_grad_() for x in (q, k, v))
        out = F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale, enable_gqa=True)
        return [out, *torch.autograd.grad(out, (q, k, v), grad)]

    q, grad = torch.randn(2, *lead, 4, 6, 8)
    check(both_passes, reference, q, *torch.randn(2, *lead, groups, 6, 8), grad, 0.0, causal, 0.3, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("size", [2, 16])
def test_attention_with_a_bias_and_a_mask_keeps_the_layout_of_its_query(define, device, size):
    q, k, v = (torch.randn(2, 5, 3, size, device=device).transpose(1, 2) for _ in range(3))
    bias, mask = torch.randn(1, 3, 5, 5, device=device), torch.rand(2, 1, 5, 5, device=device) > 0.3
    inputs = [q, k, v, bias, mask]
    (out,) = define(lambda ops, *xs: ops.sdpfa_fwd(*xs)[0], inputs).execute(inputs)
    want = F.scaled_dot_product_attention(*(x.cpu() for x in (q, k, v, bias.where(mask, -torch.inf))))
    torch.testing.assert_close(out.cpu(), want, atol=1e-4, rtol=1e-4)
    assert out.stride() == q.stride()


def test_attention_backward_drops_what_forward_dropped(define, device):
    """With the identity as values, the output shows the mask."""
    q, k, grad = torch.randn(3, 2, 2, 16, 16, device=device)
    inputs = [q, k, torch.eye(16, device=device).repeat(2, 2, 1, 1), grad, 0.25, False, 0.5]
    out, *grads = define(both_passes, inputs).execute(inputs)
    q, k, v = (x.clone().requires_grad_() for x in inputs[:3])
    want = ((0.5 * q @ k.mT).softmax(-1) * (out != 0) / 0.75) @ v
    assert 0.2 < (out == 0).float().mean() < 0.3
    torch.testing.assert_close([out, *grads], [want, *torch.autograd.grad(want, (q, k, v), grad)], atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="flash attention needs a GPU")
@pytest.mark.parametrize("p", [0.0, 0.2])
def test_attention_on_a_gpu_matches_flash_from_the_same_seed(define, p):
    inputs = [*torch.randn(4, 4, 8, 16, 8, device="cuda", dtype=torch.bfloat16), p, True, 0.3]
    torch.manual_seed(0)
    got = define(both_passes, inputs).execute(inputs)
    q, k, v = (x.clone().requires_grad_() for x in inputs[:3])
    torch.manual_seed(0)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        out = F.scaled_dot_product_attention(q, k, v, dropout_p=p, is_causal=True, scale=0.3)
    torch.testing.assert_close(got, [out, *torch.autograd.grad(out, (q, k, v), inputs[3])])


def test_the_two_forms_of_attention_are_told_apart():
    def recorded(*args, **keywords):
        with FusionDefinition() as fd:
            q = fd.define_tensor([-1] * 4, dtype=DataType.BFloat16)
            fd.ops.sdpfa_fwd(q, q, q, *(q if x == "tensor" else x for x in args), **keywords)
        return repr(fd).partition("tv0, tv0, tv0")[2].strip()

    assert (
        recorded(0.1, True, 2.0)
        == recorded(None, None, 0.1, True, 2.0)
        == ", dropout_p=0.1, is_causal=True, scale=2.0)"
    )
    assert recorded(None, True) == ", is_causal=True)"
    assert recorded("tensor", None, 0.1) == ", bias=tv0, dropout_p=0.1)"
    assert recorded(None, None, scale=2.0) == ", scale=2.0)"
    with pytest.raises(TypeError, match="pass it as a keyword"):
        recorded(None, None, 0.1)
