"""The prelude against torch: interpreted here, and compiled and run where there is a GPU."""

import functools
import math

import pytest
import torch

from distfuse.kernels.binary import disassemble, function_from_source
from distfuse.kernels.launch import compile_for, launch

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]
pytestmark = pytest.mark.parametrize("device", DEVICES)

UNARY = {
    **{name: getattr(torch, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt")},
    **{name: getattr(torch, name) for name in ("sin", "cos", "tan", "asin", "acos", "atan", "rsqrt", "sigmoid")},
    **{name: getattr(torch, name) for name in ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "signbit")},
    **{name: getattr(torch, name) for name in ("erf", "erfc", "erfinv", "lgamma", "floor", "ceil", "trunc")},
    "rint": torch.round,
}
INTEGER_BINARY = {
    **{name: getattr(torch, name) for name in ("maximum", "minimum", "floor_divide", "remainder", "fmod")},
    "trunc_divide": functools.partial(torch.div, rounding_mode="trunc"),
    "power": torch.pow,
}
FLOAT_BINARY = INTEGER_BINARY | {name: getattr(torch, name) for name in ("divide", "atan2", "nextafter", "copysign")}
FLOATS = [0.0, -0.0, 0.1, -0.3, 0.5, 1.0, -1.0, 1.5, 2.5, -2.5, 3.0, -7.0, 20.25, math.inf, -math.inf, math.nan]
INTEGERS = [1, -1, 2, -2, 3, -3, 4, 5, -5, 6, 7, -7, 13, 64, 127, -127]


def kernel(expressions, shape=(16, 16)):
    """Stores each expression of a column `a`, a row `b`, a matrix `m` and a scalar `s` in a slice of `out`."""
    rows, columns = shape
    lines = [
        "import triton",
        "import triton.language as tl",
        "from distfuse.kernels import prelude as P",
        "@triton.jit",
        "def apply(x, out):",
        f"    i = tl.arange(0, {rows})[:, None]",
        f"    j = tl.arange(0, {columns})[None, :]",
        f"    a, b, m, s = tl.load(x + i), tl.load(x + j), tl.load(x + i * {columns} + j), tl.load(x + 4)",
        *(
            f"    tl.store(out + {n * rows * columns} + i * {columns} + j, {expression})"
            for n, expression in enumerate(expressions)
        ),
    ]
    return function_from_source("\n".join(lines), "apply")


def evaluate(expressions, x, device, dtype=None):
    """Also compiles the kernel, so that the same source is known to pass both ways."""
    x = x.flatten().repeat(256 // x.numel()).to(device)
    out = torch.empty(len(expressions), 16, 16, dtype=dtype or x.dtype, device=device)
    function = kernel(expressions)
    launch(function, 1, x, out, warps=8)
    assert compile_for(function, (x, out), {}, arch=90, warps=8, stages=2).cubin
    return out.cpu()


def assert_same(actual, expected, name, **tolerance):
    expected = expected.to(actual.dtype).expand_as(actual)
    torch.testing.assert_close(actual, expected, equal_nan=True, msg=lambda text: f"{name}: {text}", **tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_unary_functions_match_torch(dtype, device):
    x = torch.tensor(FLOATS, dtype=dtype)
    *results, scalar = evaluate([*(f"P.{name}(b)" for name in UNARY), "P.sigmoid(s) + P.tanh(s)"], x, device)
    for (name, reference), result in zip(UNARY.items(), results):
        assert_same(result, reference(x), name, rtol=20 * torch.finfo(dtype).eps, atol=0)
    assert_same(scalar, x[4].sigmoid() + x[4].tanh(), "scalar")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int8, torch.uint8, torch.int32, torch.int64])
def test_binary_functions_match_torch_under_broadcasting(dtype, device):
    floating = dtype.is_floating_point
    x = torch.tensor(FLOATS, dtype=dtype) if floating else torch.tensor(INTEGERS).to(dtype)
    functions = FLOAT_BINARY if floating else INTEGER_BINARY
    operands = {"a, b": (x[:, None], x), "s, b": (x[4], x), "s, s": (x[4], x[4])}
    cases = [(name, written) for name in functions for written in operands]
    results = evaluate([f"P.{name}({written})" for name, written in cases], x, device)
    for (name, written), result in zip(cases, results):
        rtol = 4 * torch.finfo(dtype).eps if floating and name in ("power", "atan2") else 0
        assert_same(result, functions[name](*operands[written]), f"{name}({written})", rtol=rtol, atol=0)


def test_a_zero_integer_divisor_leaves_other_lanes_right(device):
    x = torch.arange(-8, 8, dtype=torch.int32)
    quotient, rest = evaluate(["P.floor_divide(a, b)", "P.remainder(a, b)"], x, device)
    assert_same(quotient[:, x != 0], x[:, None] // x[x != 0], "floor_divide")
    assert_same(rest[:, x != 0], x[:, None] % x[x != 0], "remainder")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64, torch.bool])
def test_reductions_keep_dimensions_and_propagate_nan(dtype, device):
    x = (torch.randn(16, 16, generator=torch.Generator().manual_seed(0)) * 2).round().to(dtype)
    if dtype.is_floating_point:
        x[3, 5] = math.nan
    cases = [(name, axis) for name in ("max", "min", "prod") for axis in (0, 1)]
    results = evaluate([f"P.reduce_{name}(m, {axis})" for name, axis in cases], x, device)
    references = {"max": torch.amax, "min": torch.amin, "prod": torch.prod}
    for (name, axis), result in zip(cases, results):
        assert_same(result, references[name](x, axis, keepdim=True), name)


@pytest.mark.parametrize(("dtype", "name"), [(torch.bfloat16, "bfloat16"), (torch.float16, "float16")])
def test_narrowing_rounds_to_nearest_even(dtype, name, device):
    ties = 1 + torch.arange(64) * torch.finfo(dtype).eps / 2
    nan_in_low_bits = torch.tensor([0x7F800001, -1], dtype=torch.int32).view(torch.float32)
    extremes = torch.tensor([3.4e38, -3.4e38, 65520.0, 1e-40, 6e-8, 1e-7])
    x = torch.cat([ties, -ties, torch.tensor(FLOATS), nan_in_low_bits, extremes, torch.randn(104)]).view(16, 16)
    (result,) = evaluate([f"P.widen(P.narrow(m, tl.{name}))"], x, device)
    assert_same(result, x.to(dtype), name, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_dot_accumulates_in_fp32(dtype, device):
    x = torch.randn(16, 16).to(dtype)
    (result,) = evaluate(["P.dot(m, tl.trans(m), tl.full((16, 16), 1, tl.float32))"], x, device, torch.float32)
    assert_same(result, x.double() @ x.double().T + 1, "dot", rtol=1e-5, atol=1e-5)


def test_sigmoid_takes_two_special_function_instructions(device):
    x = torch.empty(32, device=device)
    binary = compile_for(kernel(["P.sigmoid(m)"], (1, 32)), (x, x), {}, arch=90, warps=1, stages=1)
    assert disassemble(binary).count("MUFU") == 2
