"""Corners in which a compiler is tempted to differ from eager PyTorch."""

import pytest
import torch
from torch.autograd import forward_ad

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
