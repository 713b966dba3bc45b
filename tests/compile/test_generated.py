"""Generated kernels, and the reference executor, agree with eager PyTorch, forward and backward."""

import pytest
import torch
import torch.nn.functional as F

import distfuse
from distfuse.compile.codegen import kernels as kernel_source
from distfuse.compile.codegen import launcher
from distfuse.compile.schedule import tiling
from tests.support import DEVICE, assert_as_eager, data, indices, leaf

BF16, FP16 = torch.bfloat16, torch.float16


def rms_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


def rotate(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def adapted(x, weight, down, up):
    return F.linear(x, weight) + 2 * F.linear(F.linear(x, down), up)


def adapter(n, rank, dtype=BF16, features=72):
    shapes = (features, 40), (rank, 40), (features, rank)
    return leaf(n, 7, 40, dtype=dtype), *(leaf(*shape, dtype=dtype, scale=0.2) for shape in shapes)


def written(x, y):
    z = x * 2
    z[:, 1::3] = y[:, 1::3]
    z[1] += 1
    z.t()[0].mul_(3)
    return z


# Each is called with three values of n: once with static sizes, and twice on one symbolic graph.
PROGRAMS = {
    "broadcasts": (lambda x, y, z: (x * y + z).tanh(), lambda n: (leaf(n, 1, 6), leaf(5, 1), leaf(6))),
    "transposes": (lambda x, y: (x.transpose(0, 2) + y).reshape(-1, n_of(x)), lambda n: (leaf(n, 5, 6), leaf(6, 5, n))),
    "slices": (lambda x: x[1:, ::2] * x[:-1, 1::2] + x[0, 3], lambda n: (leaf(n, 10),)),
    "flips and pads": (lambda x: F.pad(x.flip(0, 1), (2, -1, 1, 0), value=0.5).exp(), lambda n: (leaf(n, 6),)),
    "concatenation": (lambda x, y: torch.cat([x, y.t(), x[:, :1] * 2], 1).sin(), lambda n: (leaf(n, 3), leaf(4, n))),
    "symbolic pieces": (lambda x: torch.cat([x, x[1:] * 2]).cos().sum(1), lambda n: (leaf(n, 9),)),
    "many pieces": (lambda x: torch.stack([x * k for k in range(9)], 1) + 1, lambda n: (leaf(n, 3),)),
    "rolls and repeats": (lambda x: x.roll(2, 1).repeat(2, 3).tril(), lambda n: (leaf(n, 5),)),
    "negative remainders": (
        lambda x: (x.T.flatten().flip(0) + 1, F.pad(x.T.flatten(), (3, 1)).view(2, -1).T.flatten() * 2),
        lambda n: (leaf(n, 2 * n),),
    ),
    "diagonals": (lambda x: x.diagonal(1).exp() + x.unfold(1, 3, 2).sum(), lambda n: (leaf(n, 40),)),
    "writes": (written, lambda n: (leaf(n, 8), leaf(n, 8))),
    "row sums": (lambda x: (x.sum(-1), x.amax(-1), x.mean(-1, keepdim=True) - x), lambda n: (leaf(n, 37),)),
    "column sums": (lambda x: (x.sum(0), x.amin(0), x - x.mean(0)), lambda n: (leaf(n, 37),)),
    "middle sums": (lambda x: (x.sum(1), x.sum((0, 2)), x.var((1, 2))), lambda n: (leaf(6, n, 7),)),
    "long rows": (lambda x: x.softmax(-1) * 1000, lambda n: (leaf(n, 9001),)),
    "few long rows": (lambda x: (x.sum(), x.abs().amax(1)), lambda n: (leaf(2, n * 4001),)),
    "long columns": (lambda x: x.square().sum(0), lambda n: (leaf(n * 101, 9),)),
    "positions": (lambda x: (x.round().argmax(1), x.min(0), x.argmin()), lambda n: (leaf(n, 11),)),
    "truth": (lambda x: ((x > 1).any(1), (x > -9).all(), (x > 0).sum(0)), lambda n: (data(n, 11),)),
    "layer norm": (lambda x, w, b: F.layer_norm(x, [33], w, b), lambda n: (leaf(2, n, 33), leaf(33), leaf(33))),
    "rms norm": (rms_norm, lambda n: (leaf(2, n, 48, dtype=BF16), leaf(48, dtype=BF16))),
    "activations": (lambda x: F.gelu(x) + F.gelu(x, approximate="tanh") * F.silu(x), lambda n: (leaf(n, 9, scale=3),)),
    "half": (lambda x, y: (x * y).sigmoid() / 3, lambda n: (leaf(n, 9, dtype=FP16), leaf(9, dtype=FP16))),
    "double": (lambda x: (x * 0.1).log_softmax(0).erf(), lambda n: (leaf(n, 9, dtype=torch.float64),)),
    "rotary": (rotate, lambda n: (leaf(2, n, 3, 8).transpose(1, 2), data(n, 8), data(n, 8))),
    "embedding": (lambda ids, table: F.embedding(ids, table) * 2, lambda n: (indices(5, n, 3), leaf(5, 6))),
    "indexing": (lambda x, i, j: x[i, :, j - 4].exp(), lambda n: (leaf(5, 3, 4), indices(5, n, 1), indices(4, 2))),
    "gather": (lambda x, i: x.gather(1, i).square(), lambda n: (leaf(n, 6), indices(6, n, 9))),
    "scatter": (lambda x, i, y: x.scatter_add(0, i, y) * 2, lambda n: (leaf(4, 6), indices(4, n, 6), leaf(n, 6))),
    "fills": (
        lambda x, i: (x.T.index_fill(0, i - 2, 3), x[:, ::2].index_fill(-1, i[0], 2), x[0, 0].index_fill(0, i * 0, 1)),
        lambda n: (leaf(n, 6), indices(3, n)),
    ),
    "learned fills": (
        lambda x, i, y: (
            torch.index_fill(x.T, 0, i, value=y),
            (x * 2).index_fill_(-1, i, y * 3),
            y.index_fill(0, i * 0, y),
        ),
        lambda n: (leaf(n, 6), indices(3, n), leaf()),
    ),
    "loss": (lambda x, y: F.cross_entropy(x, y, ignore_index=1), lambda n: (leaf(n + 9, 13), indices(13, n + 9))),
    "integers": (lambda x: ((x - 9) // 4, (x - 9) % 4, (x << 2) ^ 5, ~x), lambda n: (indices(20, n, 4),)),
    "sizes as values": (lambda x: x * x.shape[0] + torch.arange(len(x), device=x.device), lambda n: (leaf(n),)),
    "identities": (lambda x: x * torch.eye(len(x), 300, device=x.device), lambda n: (leaf(n * 50, 300),)),
    "products": (lambda a, b, c: (a @ b).relu() @ c.t(), lambda n: (leaf(2, n, 5), leaf(2, 5, 6), leaf(3, 6))),
    "outer product": (lambda a, b: (a @ b).sum(0).tanh(), lambda n: (leaf(n, 6, 1), leaf(n, 1, 5))),
    "adapter": (lambda *args: F.silu(adapted(*args)), lambda n: adapter(n, 8)),
    "wide adapter": (lambda *args: adapted(*args) + 1, lambda n: adapter(n * 3, 20, FP16, features=130)),
    "adapter, then a norm": (lambda *args: rms_norm(adapted(*args), 1.0), lambda n: adapter(n, 3)),
    "adapter, then a shuffle": (lambda *args: adapted(*args).flatten()[3::5] * 2, lambda n: adapter(n, 4)),
    "adapter in pieces": (lambda *args: F.pad(adapted(*args), (3, 2)).tanh(), lambda n: adapter(n, 4)),
}


def n_of(x):
    return x.shape[0]


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.long(but=["interpreter-*", "triton-*"])
def test_program_agrees_with_eager_at_any_size(name, executor):
    function, make = PROGRAMS[name]
    explanation = assert_as_eager(function, *(lambda n=n: make(n) for n in (5, 7, 12)))
    assert explanation.fusions


@pytest.mark.parametrize("rows", [0, 1])
@pytest.mark.parametrize("name", ["broadcasts", "concatenation", "layer norm", "embedding", "products", "adapter"])
def test_sizes_zero_and_one(name, rows, kernels):
    function, make = PROGRAMS[name]
    assert_as_eager(function, lambda: make(rows))


@pytest.mark.parametrize("narrowed", [lambda x: x[:, ::8], lambda x: x[:2].diagonal(-1)])
@pytest.mark.long(but=["interpreter-*", "triton-*"])
def test_a_size_that_varies_broadcasts_while_it_is_one(narrowed, executor):
    def function(x, y):
        return narrowed(x) * y, torch.where(y > 0, narrowed(x), y)

    sizes = [(4, 3), (5, 6), (7, 2), (12, 2), (3, 9)]
    assert_as_eager(function, *(lambda n=n, m=m: (leaf(6, n), leaf(m)) for n, m in sizes))


@pytest.mark.parametrize("name", ["transposes", "long rows", "scatter", "adapter", "long columns"])
def test_wide_indices_give_the_same(name, kernels, monkeypatch):
    """With the limit lowered, static graphs are generated wide, and symbolic ones switch when they run."""
    for module in (kernel_source, launcher):
        monkeypatch.setattr(module, "NARROW_LIMIT", 16)
    function, make = PROGRAMS[name]
    explanation = assert_as_eager(lambda *args: function(*args), *(lambda n=n: make(n) for n in (6, 9)))
    assert any("tl.program_id(0).to(tl.int64)" in fusion.source for fusion in explanation.graphs[0].fusions)


def test_a_norm_before_an_adapter_is_right_where_a_program_takes_several_tiles(kernels, monkeypatch):
    monkeypatch.setattr(tiling, "_span", lambda _space, block, loop, *_, **__: 2 * block[loop])
    shapes = (256,), (128, 256), (8, 256), (128, 8)
    explanation = assert_as_eager(
        lambda x, scale, *weights: adapted(rms_norm(x, scale), *weights) + 1,
        lambda: (leaf(128, 256, dtype=BF16), *(leaf(*shape, dtype=BF16, scale=0.2) for shape in shapes)),
    )
    assert any("col_inside" in fusion.source for fusion in explanation.fusions)


def test_a_maximum_finds_its_position_again_in_half_precision(kernels):
    assert_as_eager(lambda x, y: (x * y + 0.3).amax(1), lambda: (leaf(9, 300, dtype=BF16), leaf(300, dtype=BF16)))


def test_a_cast_shows_no_digits_that_eager_would_have_rounded_away(kernels):
    x, y = data(500, dtype=BF16), data(500, dtype=BF16)
    assert torch.equal(distfuse.jit(lambda: (x * y + x).float(), strict=True)(), (x * y + x).float())


def test_nan_infinity_and_negative_zero_survive(kernels):
    x = torch.tensor([float("nan"), float("inf"), -0.0, 0.0, -2.0], device=DEVICE)
    assert_as_eager(lambda x: (x.relu(), x.max(), x * 0, 1 / -x, x.clamp(-1, 1), x.argmax()), lambda: (x,))


@pytest.mark.skipif(DEVICE == "cuda", reason="a device-side assertion ends the process")
@pytest.mark.parametrize("wrong", [5, -1])
def test_an_index_out_of_range_is_an_error(wrong, executor):
    with pytest.raises(IndexError, match="out of range"):
        distfuse.jit(lambda x, i: x.index_select(0, i) * 2, strict=True)(data(5, 3), torch.tensor([0, wrong]))


def test_a_filled_value_gets_the_gradient_of_each_place_once(executor):
    compiled = distfuse.jit(lambda x, i, value: x.index_fill(0, i, value), strict=True)
    x, value, upstream = data(4), leaf(), torch.tensor([1.0, 10, 100, 1000], device=DEVICE)
    for places, total in [([3, 1, 1], 1010), ([2, 2, 2], 100), ([0, 1, 2], 111), ([], 0)]:
        filled = compiled(x, torch.tensor(places, dtype=torch.int64, device=DEVICE), value)
        assert torch.autograd.grad(filled, value, upstream)[0] == total


@pytest.mark.filterwarnings("ignore:Error detected in IndexFillBackward")
def test_a_derivative_whose_sizes_depend_on_the_data_is_declined(executor):
    compiled = distfuse.jit(lambda x, i, value: torch.ops.aten.index_fill(x, 0, i, value), strict=True)
    with pytest.raises(distfuse.CompileError, match="_unique"):
        compiled(data(4), indices(4, 3), leaf())


def test_dropout_keeps_its_share_and_backward_sees_the_same_mask(executor):
    compiled, x = distfuse.jit(lambda x: (F.dropout(x, 0.25), F.dropout(x, 0.25)), strict=True), leaf(200, 300)
    first, second = compiled(x)
    kept, other, again = first != 0, second != 0, compiled(x)[0] != 0
    torch.testing.assert_close(first, x * kept / 0.75)
    torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], kept / 0.75)
    assert abs(kept.float().mean() - 0.75) < 0.01
    for unrelated in (other, again, kept.roll(1, 0), kept.roll(1, 1)):
        assert abs((kept & unrelated).float().mean() - 0.75**2) < 0.01


def test_kernels_and_the_reference_executor_draw_the_same_mask(kernels, monkeypatch):
    def mask():
        torch.manual_seed(3)
        return distfuse.jit(lambda x: F.dropout(x, 0.5), strict=True)(torch.ones(40, 70, device=DEVICE))

    from_kernels = mask()
    monkeypatch.setenv("DISTFUSE_EXECUTOR", "reference")
    assert torch.equal(from_kernels, mask()) and 0 < from_kernels.count_nonzero() < 2800


def test_an_unknown_op_runs_through_torch_and_is_listed(executor):
    assert_as_eager(
        lambda x: torch.special.i0e(x.sin()).exp(),
        lambda: (data(4, 4),),
        fallbacks=["aten.special_i0e.default"],
    )


def test_an_op_that_only_checks_still_runs(executor):
    compiled = distfuse.jit(lambda x: torch.linalg.inv(x * 2), strict=True)
    torch.testing.assert_close(compiled(torch.eye(3, device=DEVICE)), torch.eye(3, device=DEVICE) / 2)
    with pytest.raises(RuntimeError, match="singular"):
        compiled(torch.zeros(3, 3, device=DEVICE))


def test_a_backward_that_checks_its_own_results_is_declined(executor):
    with pytest.raises(distfuse.CompileError, match="its backward calls an op with side effects"):
        distfuse.jit(torch.linalg.eigvals, strict=True)(leaf(3, 3))


def test_a_planned_library_call_is_no_fallback(executor):
    assert_as_eager(lambda x: (x.exp().sort(1).values.cumsum(0), x.topk(2)), lambda: (leaf(5, 6),))


@torch.library.custom_op("generated_tests::shorten", mutates_args=())
def shorten(x: torch.Tensor) -> torch.Tensor:
    return x[1:].clone()


shorten.register_fake(torch.empty_like)


def test_a_result_of_another_shape_than_traced_reaches_no_kernel(executor):
    with pytest.raises(RuntimeError, match=r"shorten.* shape \(4,\), but \(5,\) when it was traced"):
        distfuse.jit(lambda x: shorten(x).sin(), strict=True)(data(5))
