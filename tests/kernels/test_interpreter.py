import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl

from distfuse.kernels.binary import compile_kernel
from distfuse.kernels.interpreter import interpret


@triton.jit
def copy(source, target, count, stride, BLOCK: tl.constexpr = 8):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + index, tl.load(source + index * stride, index < count), index < count)


def test_arguments_may_be_strided_views_of_one_storage():
    x = torch.arange(40.0)
    interpret(copy, (2,), x[1:20:2], x[30:], 10, 2)
    assert torch.equal(x[30:], torch.arange(1.0, 20, 2)) and torch.equal(x[:30], torch.arange(30.0))


def test_arguments_may_be_bool_or_empty():
    flags, target = torch.tensor([True, False, True]), torch.zeros(3, dtype=torch.bool)
    interpret(copy, (1,), torch.empty(0, dtype=torch.bool), target, 0, 1)
    interpret(copy, (0,), flags, target, 3, 1)
    assert not target.any()
    interpret(copy, (1,), flags, target, 3, 1)
    assert torch.equal(target, flags)


@pytest.mark.parametrize(("source", "target", "verb"), [(4, 8, "reads"), (8, 4, "writes")])
def test_an_access_out_of_bounds_is_an_error(source, target, verb):
    with pytest.raises(IndexError, match=verb):
        interpret(copy, (1,), torch.zeros(source), torch.zeros(target), 8, 1)


def test_annotated_scalars_keep_their_precision():
    @triton.jit
    def kernel(reals, integers, real: tl.float64, integer: tl.int64, small: tl.int32):
        tl.store(reals, real)
        tl.store(integers, (integer << 40) + small)

    reals, integers = torch.zeros(1, dtype=torch.float64), torch.zeros(1, dtype=torch.int64)
    interpret(kernel, (1,), reals, integers, 0.1, 3, 1)
    assert reals.item() == 0.1 and integers.item() == (3 << 40) + 1
    with pytest.raises(OverflowError, match="small"):
        interpret(kernel, (1,), reals, integers, 0.1, 3, 2**31)


def test_a_loop_counter_is_a_tensor_and_library_functions_are_methods():
    @triton.jit
    def kernel(x, out, count):
        total = tl.zeros((4,), tl.float32)
        for start in range(0, count, 4):
            total += tl.load(x + start.to(tl.int64) + tl.arange(0, 4), (start < count) & (tl.arange(0, 4) < 3))
        tl.store(out + tl.program_id(1), total.sum(0) + tl.max(total, 0) * tl.program_id(1))

    out = torch.zeros(2)
    interpret(kernel, (1, 2), torch.arange(8.0), out, 8)
    assert out.tolist() == [18, 26]


@triton.jit
def compose(scale, shift, next_scale, next_shift):
    return scale * next_scale, shift * next_scale + next_shift


def test_a_custom_reduction_keeps_its_order():
    @triton.jit
    def kernel(x, out):
        digits = tl.load(x + tl.arange(0, 8))
        _, number = tl.reduce((digits * 0 + 10, digits), 0, compose)
        tl.store(out, number)

    out = torch.zeros(1, dtype=torch.int64)
    interpret(kernel, (1,), torch.arange(1, 9), out)
    assert out.item() == 12345678


def test_bf16_arithmetic_is_right_and_overflow_is_quiet():
    @triton.jit
    def kernel(x):
        values = tl.load(x + tl.arange(0, 4), tl.arange(0, 4) < 3, 2.5)
        tl.store(x + tl.arange(0, 4), tl.where(values > -1, values * values + 1, -values))

    x = torch.tensor([1.3, -7.0, 1e38, 2.5], dtype=torch.bfloat16)
    expected = torch.where(x > -1, x * x + 1, -x)
    with warnings.catch_warnings(action="error"):
        interpret(kernel, (1,), x)
    assert torch.equal(x, expected)


def test_every_patch_is_undone_even_after_an_error():
    owners = (tl, tl.core, tl.math, tl.tensor, tl.dtype, triton.JITFunction)
    before = [dict(vars(owner)) for owner in owners]
    with pytest.raises(IndexError):
        interpret(copy, (1,), torch.zeros(1), torch.zeros(8), 8, 1)
    assert [dict(vars(owner)) for owner in owners] == before


def test_threads_may_interpret_and_compile_at_once(tmp_path, monkeypatch):
    monkeypatch.setenv("DISTFUSE_CACHE_DIR", str(tmp_path))
    signature = {"source": "*fp32", "target": "*fp32", "count": "i32", "stride": "i32"}
    source, launches = torch.randn(64), 0
    with ThreadPoolExecutor(3) as pool:
        jobs = [
            pool.submit(compile_kernel, copy, signature, {"BLOCK": block}, arch=90, warps=4, stages=1)
            for block in (128, 256, 512)
        ]
        while not launches or not all(job.done() for job in jobs):
            target = torch.zeros(64)
            interpret(copy, (8,), source, target, 64, 1)
            assert torch.equal(target, source)
            launches += 1
    assert len({job.result().cubin for job in jobs}) == 3
