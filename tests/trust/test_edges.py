"""Corners in which a compiler is tempted to differ from eager PyTorch."""

import contextlib

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import distfuse
from tests.support import DEVICE, assert_as_eager, data, leaf, observe
from tests.trust.building import build_for_gpu

INTEGERS = [torch.uint8, torch.int8, torch.int32, torch.int64]


def integers(dtype):
    return torch.tensor([-128, -7, -1, 0, 1, 2, 7, 8, 31, 32, 33, 64, 100, 127], device=DEVICE).to(dtype)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_wrap_shift_and_compare_as_in_eager(dtype, kernels):
    def function(a, b):
        return a << b, a >> b, a << 70, a >> 70, 1 << b, ~a, -a, a * b, a // (b | 1), a < 200, a == -1, a > 2**40

    assert_as_eager(function, lambda: (integers(dtype)[:, None], integers(dtype)))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int16, torch.float64])
def test_kernels_on_scalars_and_rare_dtypes_compile_for_a_gpu(dtype, kernels):
    def function(x, scalar, ids):
        return x.index_add(0, ids, x[:3]), x.amax() * scalar, (x > scalar).any(), scalar.bfloat16()

    arguments = integers(dtype), integers(dtype)[4], torch.tensor([0, 0, 2], device=DEVICE)
    compiled = distfuse.jit(function, strict=True)
    torch.testing.assert_close(compiled(*arguments), function(*arguments))
    build_for_gpu(compiled)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.float8_e4m3fn])
def test_dtypes_that_kernels_lack_may_have_any_layout(dtype, kernels):
    def function(x, z):
        return torch.fft.ifft(x, dim=0), z.T.to(torch.complex64).sum(0), z.to(torch.complex64).T * 2

    def arguments():
        return data(5, 6, 7), data(4, 12).to(dtype)[:, ::2]

    got, want = (observe(f, arguments, 0)[:3] for f in (distfuse.jit(function, strict=True), function))
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("prepare", [lambda x: x, lambda x: x[1:], lambda x: x * 1], ids=["leaf", "view", "result"])
def test_a_write_through_detach_changes_the_numbers_and_not_the_history(prepare, executor):
    def function(x):
        x.detach()[0].mul_(3)
        return x.square()

    def outcome(function):
        torch.manual_seed(0)
        x = leaf(4, 5)
        given = prepare(x)
        (function(given).sum() + given.sin().sum()).backward()
        return given, x, x.grad, x.is_leaf

    torch.testing.assert_close(outcome(distfuse.jit(function, strict=True)), outcome(function))


@pytest.mark.filterwarnings("ignore")
def test_a_forward_mode_tangent_is_refused_rather_than_lost():
    compiled, x = distfuse.jit(lambda x: x.sin() * 2, strict=True), data(3)
    with forward_ad.dual_level():
        torch.testing.assert_close(compiled(x), x.sin() * 2)
        with pytest.raises(RuntimeError, match="no forward-mode autodiff"):
            compiled(forward_ad.make_dual(x, data(3)))


MASKED_WRITES = {
    "a scalar": (lambda mask: mask, ()),
    "a value for each": (lambda mask: mask, (4, 5)),
    "a row for all": (lambda mask: mask[:, 0], (1, 1, 3, 5)),
    "after a number": (lambda mask: (1, mask[0]), (2, 1)),
    "after a slice": (lambda mask: (slice(1, None), mask[0], slice(None, None, 2)), (2, 3)),
    "after an ellipsis": (lambda mask: (..., mask[0], 2), (2, 2)),
    "nothing chosen": (lambda mask: mask & False, (0, 5)),
}


def two_by_three():
    return torch.tensor([[True, False, True], [False, True, True]], device=DEVICE)


@pytest.mark.parametrize("name", MASKED_WRITES)
def test_values_written_through_a_mask_get_their_gradient(name, kernels):
    index, shape = MASKED_WRITES[name]

    def function(x, mask, values):
        y = x.sin()
        y[index(mask)] = values
        return y * x

    assert_as_eager(function, lambda: (leaf(2, 3, 5), two_by_three(), leaf(*shape)))


def test_index_put_with_a_mask_accumulates_and_counts_its_values(kernels):
    def function(x, mask, values):
        return x.index_put((mask,), values, accumulate=True), (x * 2).index_put_((mask,), values=values[0])

    assert_as_eager(function, lambda: (leaf(2, 3), two_by_three(), leaf(4)))
    if DEVICE == "cpu":  # A device-side assertion ends the process.
        with pytest.raises(RuntimeError, match="one value for each element"):
            distfuse.jit(function, strict=True)(leaf(2, 3), two_by_three(), leaf(3))


def test_a_result_whose_gradient_reaches_no_argument(executor):
    assert_as_eager(lambda x: torch.linalg.vector_norm(x, 0) * 2, lambda: (leaf(),))


def test_integers_from_linspace_are_rounded_as_in_eager(kernels):
    def function(start):
        return torch.linspace(start, 0, 50, dtype=torch.int64, device=DEVICE), torch.linspace(
            start, 0, 50, device=DEVICE
        )

    arguments = (torch.tensor(4.3, device=DEVICE),)
    torch.testing.assert_close(distfuse.jit(function, strict=True)(*arguments), function(*arguments))


def test_one_number_is_added_at_every_index(kernels):
    def function(x, ids, y):
        return x.index_put((ids,), torch.cat(y.chunk(2)[::-1])[0], accumulate=True)

    ids = torch.tensor([1, 3, 3, 0, 2], device=DEVICE)
    assert_as_eager(function, *(lambda n=n: (data(4, 2), ids, data(n)) for n in (6, 4)))


def test_a_slice_with_steps_has_a_gradient_at_a_length_where_it_is_empty(executor):
    def function(x):
        last = (x * 2)[1::2].split(1)[-1]
        return last + 1, last[1::2] + 1

    assert_as_eager(function, *(lambda n=n: (leaf(n),) for n in (8, 6, 7)))


def test_a_vector_that_is_empty_at_these_sizes_joins_a_matrix(executor):
    def function(x, y):
        return torch.cat([x, y[1::2][1:]], -1) * 2

    assert_as_eager(function, *(lambda n=n: (data(3, n), data(n)) for n in (2, 3)))


def test_a_scatter_into_an_expanded_argument_gives_each_element_its_own_memory(executor):
    def function(x, ids):
        return x.index_add(0, ids, x[:2] * 3) + 1

    assert_as_eager(function, lambda: (data(4).expand(5, 4), torch.tensor([3, 1], device=DEVICE)))


@pytest.mark.parametrize(("size", "step"), [(2, 3), (4, 4), (3, 3)])
def test_a_write_to_windows_keeps_the_elements_between_them(size, step, kernels):
    def function(x):
        y = x * 2
        y.unfold(0, size, step).add_(1)
        return y

    if size == 3:
        assert_as_eager(function, lambda: (leaf(9),))
        return
    with pytest.warns(distfuse.FallbackWarning, match="windows of `unfold`"):
        torch.testing.assert_close(distfuse.jit(function)(x := data(9)), function(x))


@pytest.mark.parametrize(
    "expand", [lambda y: y.expand(1, -1), lambda y: y.expand_as(y), lambda y: torch.broadcast_to(y, (1, 1, len(y)))]
)
def test_a_write_through_an_expansion_that_repeats_nothing_keeps_every_digit(expand, kernels):
    def function(x, new):
        y = x * 1e30 * 1e9
        expand(y).copy_(new)
        return y, y.add_(y.sum().expand_as(y))

    assert_as_eager(function, *(lambda n=n: (data(n), leaf(n)) for n in (5, 7)))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "write",
    [
        lambda y: y.expand(3, 4).fill_(1),
        lambda y: y.expand(3, 4)[1].copy_(y.sign()),
        lambda y: torch.sign(y, out=torch.broadcast_tensors(y, y[None])[0][0]),
    ],
)
def test_a_write_through_any_other_expansion_is_left_to_eager(write, mode):
    def function(x):
        y = x * 1e9
        write(y)
        return y

    with mode(), pytest.warns(distfuse.FallbackWarning, match="writes through `expand`"):
        torch.testing.assert_close(distfuse.jit(function)(x := data(4)), function(x))


@pytest.mark.parametrize(
    ("write", "crosses"),
    [
        (lambda a, b: torch._foreach_mul_([a, a], 2), True),
        (lambda a, b: torch._foreach_add_([a, b], [b, a]), True),
        (lambda a, b: torch._foreach_add_([a[1:], b[1:]], [b[:-1], a[:-1]]), True),
        (lambda a, b: torch._foreach_mul_([a, b], [a, b]), False),
        (lambda a, b: torch._foreach_add([a, b], [b, a]), False),
    ],
)
@pytest.mark.skipif(DEVICE != "cpu", reason="eager's own writes race on a GPU")
def test_a_write_to_a_list_that_crosses_its_operands_is_left_to_eager(write, crosses):
    def function(a, b):
        write(a, b)
        return a + 2 * b

    a, b = data(4), data(4)
    with pytest.warns(distfuse.FallbackWarning, match="one by one") if crosses else contextlib.nullcontext():
        got = distfuse.jit(function, strict=not crosses)(a.clone(), b.clone())
    torch.testing.assert_close(got, function(a, b))


@pytest.mark.skipif(DEVICE != "cpu", reason="eager's own writes race on a GPU")
def test_a_write_to_a_list_of_arguments_that_come_to_overlap_is_left_to_eager():
    compiled, x = distfuse.jit(lambda a, b: torch._foreach_mul_([a, b], 2)), torch.ones(4)
    compiled(data(3), data(3))
    with pytest.warns(distfuse.FallbackWarning, match="one by one"):
        compiled(x[:3], x[1:])
    assert x.tolist() == [2, 4, 4, 2]


def overwritten_through_expand(x):
    y = x * 1e9
    y.expand(3, 4)[1].copy_(x)
    return y * y


class WritesInBackward(torch.autograd.Function):
    @staticmethod
    def forward(_ctx, x):
        return x * 2

    @staticmethod
    def backward(_ctx, grad):
        return overwritten_through_expand(grad)


@pytest.mark.parametrize(
    "function",
    [lambda x: checkpoint(overwritten_through_expand, x, use_reentrant=False), lambda x: WritesInBackward.apply(x)],
)
def test_a_write_through_expand_in_a_nested_graph_is_left_to_eager(function):
    with pytest.warns(distfuse.FallbackWarning, match="writes through `expand`"):
        torch.testing.assert_close(*(observe(f, lambda: (leaf(4),), 0) for f in (distfuse.jit(function), function)))


def test_diagonals_and_windows_of_a_leaf_that_has_gaps_and_starts_late(kernels):
    def function(x):
        return x.diagonal(-1, 2, 0).sin(), x.unfold(1, 3, 2).cos()

    assert_as_eager(function, *(lambda n=n: (data(n, 8, 10)[1:, :, ::2].requires_grad_(),) for n in (5, 7)))


def test_a_tracked_write_to_a_detached_argument_leaves_its_history_alone(kernels):
    assert_as_eager(lambda x, w: (x.detach().copy_(w * 1) * 2, x * 3), lambda: (leaf(4) * 1, leaf(4)))


def test_an_arguments_memory_with_a_history_of_its_own_is_left_to_eager(kernels):
    def function(x, w):
        return x.detach().copy_(w * 2)[1:], x[:-1]

    with pytest.warns(distfuse.FallbackWarning, match="history of its own"):
        got, want = (observe(f, lambda: (leaf(4), leaf(4)), 0) for f in (distfuse.jit(function), function))
    torch.testing.assert_close(got, want)


def test_a_view_of_an_expanded_argument_gives_each_row_its_own_gradient(kernels):
    def function(x):
        return x + x, x.unflatten(-1, (2, -1))

    makers = [lambda n=n: (data(8).expand(n, 8).requires_grad_(),) for n in (4, 5)]
    with pytest.warns(distfuse.FallbackWarning, match="is expanded"):
        got, want = ([observe(f, make, 0) for make in makers] for f in (distfuse.jit(function), function))
    torch.testing.assert_close(got, want)


def test_a_thin_product_whose_operands_repeat_along_the_inner_dimension(kernels):
    def function(row, large, small):
        x = row.expand(4, 72)
        return x.T @ x + 1, large @ small.expand(72, 4)

    def arguments():
        row, small = torch.arange(72.0, device=DEVICE) % 3, torch.tensor([1, 2, torch.inf, 0], device=DEVICE)
        return row.bfloat16(), torch.ones(40, 72, device=DEVICE).bfloat16(), small.bfloat16()

    explanation = assert_as_eager(function, arguments)
    assert sum(fusion.source.count("P.dot(") for fusion in explanation.fusions) == 2


@pytest.mark.parametrize("write", [lambda x: x.mul_(2), lambda x: x.index_put_((x > 0,), x.sum())])
def test_views_of_an_overwritten_argument_follow_its_own_strides(write, kernels):
    def function(x):
        write(x)
        return x.expand(3, *x.shape), x[1:, : x.shape[1] - 2], x.T[x.shape[1] - 1]

    assert_as_eager(function, *(lambda n=n: (data(6, n, 2)[1:, :, 1],) for n in (5, 7, 9)))
