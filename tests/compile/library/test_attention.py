"""Attention against plain fp64 autograd. With a GPU, every CUDA backend runs too."""

import math

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from distfuse.compile.library import attention as module
from distfuse.compile.library.attention import Problem, attention, attention_backward, choose_backend
from distfuse.kernels import sparse_attention

BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def setting(device, dtype, backend):
    marks = [needs_gpu] if device == "cuda" else []
    return pytest.param((device, dtype, backend), marks=marks, id=f"{device}-{backend}-{str(dtype)[6:]}")


LIBRARIES = [
    *(setting("cpu", dtype, "cpu") for dtype in (FP32, BF16, FP64)),
    setting("cpu", FP32, "math"),
    *(setting("cuda", dtype, "efficient") for dtype in (FP32, BF16)),
]
SPARSE = [setting("cpu", FP32, "sparse"), setting("cuda", BF16, "sparse")]
UNMASKED = [*LIBRARIES, *(setting("cuda", dtype, name) for dtype in (BF16, FP16) for name in ("cudnn", "flash"))]
ALLOWED = {
    "cudnn": [SDPBackend.CUDNN_ATTENTION],
    "flash": [SDPBackend.FLASH_ATTENTION],
    "cpu": [SDPBackend.FLASH_ATTENTION],
    "efficient": [SDPBackend.EFFICIENT_ATTENTION],
}


def make_inputs(device, dtype, batch=2, heads=2, groups=1, queries=70, keys=70, size=16, size_v=16):
    """Token-major, as a model has them, with v a slice of a wider buffer."""
    torch.manual_seed(0)
    q, k = torch.randn(batch, queries, heads, size), torch.randn(batch, keys, groups, size)
    wide, grad = torch.randn(batch, keys, groups + 2, size_v), torch.randn(batch, queries, heads, size_v)
    q, k, wide, grad = (x.to(device, dtype).transpose(1, 2) for x in (q, k, wide, grad))
    return q, k, wide[:, 2:], grad


def reference(q, k, v, grad, mask, causal, scale):
    leaves = q, k, v = [x.double().requires_grad_() for x in (q, k, v)]
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * scale
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask.double()
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    blind = (scores == -math.inf).all(3, keepdim=True)
    out = scores.masked_fill(blind, 0).softmax(3).masked_fill(blind, 0) @ v
    return scores.detach().logsumexp(3), out.detach(), *torch.autograd.grad(out, leaves, grad.double())


def check(where, inputs, mask=None, *, causal=False, scale=0.3, exact_backend=True):
    device, dtype, backend = where
    q, k, v, grad = inputs
    mask = None if mask is None else mask.to(device)
    options = {"causal": causal, "scale": scale, "varying": False, "kernels": backend == "sparse"}
    with sdpa_kernel([*ALLOWED.get(backend, []), SDPBackend.MATH]):
        assert not exact_backend or module._plan(q, k, v, mask, *options.values())[0] == backend
        out, lse = attention(q, k, v, mask, **options)
        results = (out, *attention_backward(grad, q, k, v, out, lse, mask, **options))
    wanted_lse, *wanted = reference(q, k, v, grad, mask, causal, scale)
    tolerance = {FP64: 1e-12, FP32: 1e-5, FP16: 2e-3, BF16: 1.5e-2}[dtype]
    for name, actual, expected in zip(("out", "dq", "dk", "dv"), results, wanted):
        assert actual.shape == expected.shape and actual.dtype == dtype, name
        assert actual.transpose(1, 2).is_contiguous(), name
        assert (actual.double() - expected).norm() <= tolerance * max(expected.norm(), 1), name
    assert lse.is_contiguous() and lse.dtype == torch.promote_types(dtype, FP32) and lse.isfinite().all()
    ordinary = wanted_lse > -1e6
    torch.testing.assert_close(lse[ordinary].double(), wanted_lse[ordinary], rtol=tolerance, atol=tolerance)
    return results


def padded_causal(length=70):
    """The first sequence is padded on the left, so its first rows see nothing, and the second on the right."""
    index = torch.arange(length)
    return (index[:, None] >= index) & torch.stack([index >= 5, index < length - 9])[:, None, None]


def as_additive(mask, dtype, hidden):
    return torch.zeros(mask.shape, dtype=dtype).masked_fill(~mask, hidden)


@pytest.mark.parametrize("where", UNMASKED)
@pytest.mark.parametrize(("causal", "size"), [(False, 64), (True, 64), (True, 20)])
def test_unmasked_attention_matches_the_reference(where, causal, size):
    check(where, make_inputs(*where[:2], heads=4, groups=2, size=size, size_v=size), causal=causal)


@pytest.mark.parametrize("where", [*UNMASKED, *SPARSE])
def test_large_queries_run_one_group_of_heads_at_a_time(where, monkeypatch):
    plan, heads = module._plan, set()
    monkeypatch.setattr(module, "_LARGE", 0)
    monkeypatch.setattr(module, "_plan", lambda q, *rest: heads.add(q.shape[1]) or plan(q, *rest))
    mask = padded_causal(40) if where[2] == "sparse" else None
    check(where, make_inputs(*where[:2], heads=6, groups=3, queries=40, keys=40), mask, causal=mask is None)
    assert heads == {6, 2}


@pytest.mark.parametrize("where", UNMASKED)
@pytest.mark.parametrize(("queries", "keys"), [(9, 40), (40, 9)])
def test_a_causal_mask_starts_at_the_top_left(where, queries, keys):
    check(where, make_inputs(*where[:2], queries=queries, keys=keys), causal=True, exact_backend=where[2] != "flash")


@pytest.mark.parametrize(
    "where", [*LIBRARIES, *SPARSE, setting("cpu", BF16, "sparse"), setting("cuda", FP16, "sparse")]
)
def test_rows_that_see_no_key_give_zeros(where):
    out, dq, _, _ = check(where, make_inputs(*where[:2]), padded_causal())
    assert not out[0, :, :5].any() and not dq[0, :, :5].any()


@pytest.mark.parametrize("where", [*LIBRARIES, *SPARSE])
@pytest.mark.parametrize("hidden", ["inf", "min"])
def test_additive_masks_match_the_reference_even_in_wholly_hidden_rows(where, hidden):
    mask = as_additive(padded_causal(), where[1], -math.inf if hidden == "inf" else torch.finfo(where[1]).min)
    check(where, make_inputs(*where[:2]), mask)


@pytest.mark.parametrize("where", [*LIBRARIES, *SPARSE])
@pytest.mark.parametrize("kind", ["per head", "keys only", "bias"])
def test_masks_broadcast_and_combine_with_the_causal_flag(where, kind):
    inputs = make_inputs(*where[:2], batch=1, heads=4, groups=2, queries=66, keys=35)
    if kind == "bias":
        mask = torch.randn(1, 4, 1, 35).to(where[1])
    else:
        mask = (
            (torch.rand(1, 4, 66, 36) if kind == "per head" else torch.rand(1, 1, 1, 36)).to(where[0]).gt(0.3)[..., 1:]
        )
    check(where, inputs, mask, causal=True)


@pytest.mark.parametrize("where", SPARSE)
@pytest.mark.parametrize(("processors", "parts", "size"), [(8, 1, 16), (9, 2, 16), (132, 4, 136)])
def test_few_heads_of_keys_share_their_queries_among_programs(where, processors, parts, size, monkeypatch):
    monkeypatch.setattr(sparse_attention, "FEWEST_QUERIES_TO_SPLIT", 0)
    monkeypatch.setattr(sparse_attention, "_processors", lambda _: processors)
    summed, sum_groups = [], module.sum_groups
    monkeypatch.setattr(module, "sum_groups", lambda x, groups: summed.append(x.shape[1]) or sum_groups(x, groups))
    check(where, make_inputs(*where[:2], heads=8, groups=2, size=size), padded_causal())
    assert summed == [2 * parts] * 2


@pytest.mark.parametrize("where", SPARSE)
def test_full_empty_and_partial_tiles_mix(where):
    index = torch.arange(200)
    distance = index[:, None] - index
    window_and_sink = (distance >= 0) & ((distance < 60) | (index < 64))
    check(where, make_inputs(*where[:2], batch=1, queries=200, keys=200), window_and_sink[None, None])


@pytest.mark.parametrize("where", [*SPARSE, setting("cuda", FP32, "efficient")])
@pytest.mark.parametrize(("size", "size_v"), [(3, 5), (72, 40), (128, 128), (192, 128), (256, 256)])
def test_any_head_size_works(where, size, size_v):
    inputs = make_inputs(*where[:2], batch=1, queries=40, keys=40, size=size, size_v=size_v)
    check(where, inputs, padded_causal(40)[:1], scale=size**-0.5)


@pytest.mark.parametrize("where", [*UNMASKED, *SPARSE])
@pytest.mark.parametrize("sizes", [{name: n} for name in ("batch", "queries", "keys") for n in (0, 1)], ids=str)
def test_sizes_zero_and_one_work(where, sizes):
    inputs = make_inputs(*where[:2], **{"queries": 3, "keys": 3, **sizes})
    mask = torch.ones(1, 1, 1, 1, dtype=torch.bool) if where[2] == "sparse" else None
    check(where, inputs, mask, causal=True, exact_backend=False)


@pytest.mark.parametrize("where", [*UNMASKED, *SPARSE])
def test_head_major_misaligned_and_expanded_tensors_work(where):
    q, k, v, grad = make_inputs(*where[:2], queries=9, keys=9)
    misaligned = torch.cat([k[..., :1], k], 3)[..., 1:]
    mask = padded_causal(9) if where[2] == "sparse" else None
    check(where, (q.contiguous(), misaligned, v, grad[:1, :1, :1, :1].expand_as(grad)), mask)


@pytest.mark.parametrize("scale", [0.0, -0.5])
def test_any_scale_works_under_a_mask(scale):
    check(("cpu", FP32, "sparse"), make_inputs("cpu", FP32), padded_causal(), scale=scale, exact_backend=False)


def test_shapes_that_do_not_fit_are_refused():
    q, k, v, _ = make_inputs("cpu", FP32, heads=3, groups=2)
    options = {"causal": False, "scale": None, "varying": False, "kernels": True}
    with pytest.raises(ValueError, match="divides"):
        attention(q, k, v, None, **options)
    with pytest.raises(ValueError, match="broadcasts"):
        attention(q[:, :2], k, v, padded_causal(20), **options)


@pytest.mark.parametrize(
    ("change", "backend"),
    [
        ({}, "cudnn"),
        ({"varying": True}, "flash"),
        ({"cudnn": False}, "flash"),
        ({"single": True}, "flash"),
        ({"varying": True, "skewed": True}, "efficient"),
        ({"size": 192, "size_v": 128}, "efficient"),
        *(({"size": 256, "size_v": 256, "capability": gpu}, "flash") for gpu in ((8, 6), (8, 9), (10, 0), (12, 0))),
        *(({"size": 224, "size_v": 224, "capability": gpu}, "efficient") for gpu in ((8, 6), (8, 9), (12, 0))),
        ({"size": 224, "size_v": 224, "capability": (10, 0)}, "flash"),
        ({"masked": True}, "sparse"),
        ({"masked": True, "kernels": False}, "efficient"),
        ({"masked": True, "size": 512}, "efficient"),
        ({"masked": True, "dtype": FP32}, "efficient"),
        ({"dtype": FP32, "efficient": False}, "math"),
        ({"dtype": FP64}, "math"),
        ({"capability": (7, 5)}, "math"),
        ({"device": "cpu"}, "cpu"),
    ],
    ids=str,
)
def test_the_backend_follows_shapes_and_options(change, backend):
    llama = Problem("cuda", (9, 0), BF16, 64, 64, masked=False, skewed=False, single=False, varying=False, kernels=True)
    assert choose_backend(llama._replace(**change)) == backend


@needs_gpu
def test_the_masked_backward_is_right_and_deterministic_at_a_real_size():
    inputs = make_inputs("cuda", BF16, heads=32, groups=8, queries=701, keys=701, size=64, size_v=64)
    first, second = (check(("cuda", BF16, "sparse"), inputs, padded_causal(701), scale=0.125) for _ in range(2))
    assert all(map(torch.equal, first, second))


@needs_gpu
def test_a_replayed_graph_sees_the_masks_new_values():
    q, k, v, _ = make_inputs("cuda", BF16)
    mask = padded_causal().cuda()
    options = {"causal": False, "scale": None, "varying": False, "kernels": True}
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        attention(q, k, v, mask, **options)
    with torch.cuda.graph(graph, stream=stream):
        replayed = [attention(q, k, v, mask, **options)[0] for _ in range(2)]
    mask.logical_not_()
    graph.replay()
    assert all(torch.equal(out, attention(q, k, v, mask, **options)[0]) for out in replayed)
