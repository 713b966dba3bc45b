"""Every op against torch."""

import math
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from distfuse import DataType, FusionDefinition

INF, NAN = math.inf, math.nan
UNARY_NAMES = """abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc erfinv exp exp2 expm1 floor frac isfinite
isinf isnan isneginf isposinf isreal lgamma log log10 log1p log2 logical_not neg real reciprocal relu round rsqrt
sigmoid sign signbit sin sinh sqrt tan tanh trunc"""
BINARY_NAMES = """add atan2 complex div eq fmod ge gt le logical_and logical_or logical_xor lt maximum minimum mul ne
nextafter pow remainder sub"""
INTEGER_NAMES = "add bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor gcd pow remainder"
UNARY, BINARY, ON_INTEGERS = (
    {name: getattr(torch, name) for name in names.split()} for names in (UNARY_NAMES, BINARY_NAMES, INTEGER_NAMES)
)
UNARY |= {"silu": F.silu, "set": torch.clone, "segment_set": torch.clone, "erfcinv": lambda x: torch.erfinv(1 - x)}
BINARY |= {"truediv": torch.true_divide}
ON_INTEGERS |= {
    "div": lambda a, b: a.div(b, rounding_mode="trunc"),
    "truediv": torch.true_divide,
    "mod": torch.fmod,
    "ceilDiv": lambda a, b: (a / b).ceil().to(a.dtype),
    "logical_right_shift": lambda a, b: ((a.long() & 0xFFFFFFFF) >> b).int(),
}


def each(table):
    return (lambda ops, *xs: [getattr(ops, name)(*xs) for name in table]), (
        lambda *xs: [f(*xs) for f in table.values()]
    )


def test_unary_ops(check):
    check(*each(UNARY), torch.tensor([-2.5, -0.75, -0.0, 0.25, 0.5, 1.5, 3.0, INF, -INF, NAN]))


def test_binary_ops_broadcast(check):
    check(*each(BINARY), torch.randn(3, 1), torch.tensor([-2.0, 0.5, 3.0, 1.0]))


def test_integer_ops(check):
    a, b = torch.tensor([-9, -1, 0, 7, 100], dtype=torch.int32), torch.tensor([2, 1, 3, 2, 3], dtype=torch.int32)
    check(*each(ON_INTEGERS), a, b)
    check(lambda ops, x: ops.bitwise_not(x), torch.bitwise_not, a)


@pytest.mark.parametrize("count", [0, 3, 64])
def test_a_logical_shift_brings_in_zeros(check, count):
    x = torch.tensor([-1, 2**40])
    want = x if count == 0 else torch.tensor([(n % 2**64) >> count for n in x.tolist()])
    check(lambda ops, x, n: ops.logical_right_shift(x, n), lambda *_: want, x, count)


def test_ops_of_three_or_four_operands(check):
    check(
        lambda ops, a, b, c, s: [
            *(ops.add_alpha(a, b, s), ops.sub_alpha(a, b, s), ops.lerp(a, b, c), ops.addcmul(a, b, c, s)),
            *(ops.where(ops.gt(a, 0), b, s), ops.clamp(a, -0.5, s), ops.clamp(a, None, s), ops.threshold(a, s, 7)),
        ],
        lambda a, b, c, s: [
            *(a + s * b, a - s * b, torch.lerp(a, b, c), torch.addcmul(a, b, c, value=s)),
            *(torch.where(a > 0, b, s), a.clamp(-0.5, s), a.clamp(None, s), F.threshold(a, s, 7)),
        ],
        *torch.randn(3, 4, 5),
        0.3,
    )


def test_bools_and_eight_bit_floats_are_ordered_as_their_values(check):
    flags, small = torch.tensor([False, True, False]), torch.tensor([1.0, -3.0, 2.0]).to(torch.float8_e4m3fn)
    check(
        lambda ops, b, x: [
            ops.abs(b),
            *ops.topk(b, 1),
            ops.argsort(x, 0),
            ops.cast(ops.clamp(x, 0, 1), DataType.Float),
        ],
        lambda b, x: [b, b[1:2], torch.tensor([1]), x.float().argsort(), x.float().clamp(0, 1)],
        flags,
        small,
    )


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [(torch.bfloat16, 1.0, 2.0), (torch.float16, -1.5, 3.7), (torch.float32, 2.0**20, 2.0**20 + 1)],
)
def test_uniform_numbers_reach_every_end_but_the_upper_bound(define, device, dtype, low, high):
    (drawn,) = define(lambda ops: ops.uniform(low, high, [2**16], DataType(dtype)), []).execute([], device=device)
    least, bound = torch.tensor([low, high], dtype=dtype)
    assert (drawn.min(), drawn.max()) == (least, torch.nextafter(bound, least))


def test_python_operators(check):
    def both(x, n):
        return [2 - x * x / 3 + -x, abs(x) ** 2 % 1.5, (x > 0) & ~(x >= 1) | (n == 2) ^ (n != 3), n << 1, n >> 1, x @ x]

    check(lambda _, x, n: both(x, n), both, torch.randn(4, 4), torch.arange(4))


def test_scalars_are_computed_on_the_host_as_tensors_would_be(check):
    names = [name for name in UNARY if name != "segment_set"]
    for number in (0.75, -1.5, 0.0):
        check(
            lambda ops, s: [ops.full([1], getattr(ops, name)(s)) for name in names],
            lambda s: [UNARY[name](torch.tensor([s], dtype=torch.float64)) for name in names],
            number,
        )
    check(
        lambda ops, a, b: [ops.full([1], op(a, b)) for op in (ops.div, ops.mod, ops.pow, ops.gcd, ops.ceilDiv)],
        lambda *_: [torch.tensor([n]) for n in (-3, -1, 49, 1, -3)],
        -7,
        2,
    )


def test_type_promotion_is_nvfusers():
    with FusionDefinition() as fd:
        ops, types = fd.ops, DataType
        half, bf16, int32, flag, double = (
            fd.define_tensor([-1], dtype=dtype)
            for dtype in (types.Half, types.BFloat16, types.Int32, types.Bool, types.Double)
        )
        single, number = fd.define_tensor([], dtype=types.Double), fd.define_scalar(2.0)
        expected = [
            (
                types.Float,
                [half + half, -bf16, ops.exp(int32), int32 * number, half * single, ops.where(flag, half, bf16)],
            ),
            (types.Half, [ops.where(flag, half, number), ops.relu(half), ops.sum(half), ops.abs(half)]),
            (types.Int32, [int32 + 1, ops.div(int32, int32), ops.max(int32), flag * int32]),
            (types.Int, [ops.sum(int32), ops.sum(flag), flag + 1, ops.where(flag, 3, 5)]),
            (
                types.Double,
                [half + double, ops.where(flag, 3.0, 5.0), int32 + single, ops.reciprocal(fd.define_scalar(2))],
            ),
            (types.ComplexFloat, [half * 1j]),
        ]
    for dtype, values in expected:
        assert [value.dtype() for value in values] == [dtype] * len(values)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_computed_in_float32_and_rounded_by_casts(check, dtype):
    check(
        lambda ops, x: [
            x * x,
            ops.cast(ops.cast(x * x, DataType(dtype)), DataType.Float),
            ops.silu(x),
            ops.sum(x, [1]),
        ],
        lambda x: [x.float() ** 2, (x * x).float(), F.silu(x), x.sum(1)],
        torch.randn(3, 40).to(dtype),
    )


def test_complex_numbers_and_eight_bit_floats(check):
    check(
        lambda ops, z, x, s: [
            *(ops.rsqrt(z) * s + x, ops.abs(z), ops.real(z), ops.imag(z), ops.sum(z, [0]), ops.var(z, [1])),
            *(ops.where(x > 0, 1j, 2 + 0j), ops.cast(ops.cast(x, DataType.Float8_e4m3fn), DataType.Float)),
        ],
        lambda z, x, s: [
            *(z.rsqrt() * s + x, z.abs(), z.real, z.imag, z.sum(0), z.var(1)),
            *(torch.where(x > 0, 1j, 2 + 0j).cdouble(), x.to(torch.float8_e4m3fn).float()),
        ],
        torch.randn(4, 3, dtype=torch.complex64).T,
        torch.randn(4),
        3 + 0.5j,
    )


@pytest.mark.parametrize("shape", [(5, 6, 7), (1, 6, 1)])
def test_reductions(check, shape):
    check(
        lambda ops, x: [
            *(
                ops.sum(x),
                ops.sum(x, [0, -1], True),
                ops.prod(x, 1, False, DataType.Double),
                ops.prod(x, DataType.Float),
            ),
            *(ops.max(x, dim=1), ops.min(x, dims=[2], keepdim=True), ops.sum(x > 0, [1]), ops.max(x > 0, [1])),
            *(ops.var(x, [1], 1), *ops.var_mean(x, [0, 1], 0, True), *ops.welford(x, [1])),
        ],
        lambda x: [
            *(x.sum(), x.sum((0, 2), True), x.double().prod(1), x.prod()),
            *(x.amax(1), x.amin(2, True), (x > 0).sum(1), (x > 0).any(1)),
            *(x.var(1), *torch.var_mean(x, (0, 1), correction=0, keepdim=True)),
            *(x.mean(1), 5 * x.var(1), torch.full(shape[::2], 6)),
        ],
        torch.randn(shape),
    )


def test_empty_tensors(check):
    check(
        lambda ops, x, y: [
            *(ops.sum(x, [1]), ops.prod(x, [1]), ops.sum(x, [0]), ops.exp(x), ops.reshape(x, [0, 7])),
            *(ops.cat([x, y], 1), ops.pad(x, [1, 1], 2.0), ops.cat([ops.slice(y, [0, 0], [3, 0]), y], -1)),
        ],
        lambda x, y: [x.sum(1), x.prod(1), x.sum(0), x, x.reshape(0, 7), y, torch.full((3, 2), 2.0), y],
        torch.zeros(3, 0),
        torch.randn(3, 2),
    )


def test_scans_and_sorting(check):
    check(
        lambda ops, x, k: [
            *(ops.cumsum(x, 1), ops.cumprod(x, 0), ops.cummax(x, -1), ops.cummin(x, 0), ops.cumsum(x > 0, 1)),
            *(ops.argsort(x, 1, descending=True), *ops.topk(x, k, 1, True, True)),
        ],
        lambda x, k: [
            *(x.cumsum(1), x.cumprod(0), x.cummax(-1)[0], x.cummin(0)[0], (x > 0).cumsum(1)),
            *(x.argsort(1, descending=True), *x.topk(k, 1)),
        ],
        torch.randn(4, 9),
        3,
    )


@pytest.mark.parametrize("name", ["batch_norm", "instance_norm"])
@pytest.mark.parametrize("training", [True, False])
def test_norms_update_their_running_statistics(define, device, name, training):
    inputs = [torch.randn(3, 4, 5, device=device), *torch.rand(4, 4, device=device)]
    x, weight, bias, mean, variance = (t.clone() for t in inputs)
    want = getattr(F, name)(x, mean, variance, weight, bias, training, 0.1, 1e-5)
    fd = define(lambda ops, *values: getattr(ops, name)(*values, 0.1, 1e-5, training), inputs)
    torch.testing.assert_close([fd.execute(inputs)[0], *inputs[3:]], [want, mean, variance])


@pytest.mark.parametrize("static", [False, True])
def test_views_and_joins(check, static):
    check(
        lambda ops, x, row: [
            ops.broadcast(row, [True, False, True]) + ops.permute(x, [0, -1, 1]),
            ops.broadcast_in_dim(row, ops.shape(x), [2]) * 2,
            ops.expand(ops.reshape(row, [1, -1]), [3, -1]),
            ops.reshape(x + 1, [ops.size(x, 0) * ops.at(ops.tensor_sizes(x), 1), 2, -1]),
            ops.squeeze(ops.slice(x, [0, 1, -3], [9, 2, 4]), [1]),
            ops.slice(x * 2, [0, 0, 0], x.shape(), [1, 2, 3]),
            ops.cat([x, -x, x], dim=1),
            ops.pad(x, [1, 2, -1, 0], 1.5),
            ops.triu(x, -1),
            ops.stride_order(x, [0, 2, 1]),
        ],
        lambda x, row: [
            *(row[None, :, None] + x.mT, 2 * row.expand_as(x), row.expand(3, 4), (x + 1).reshape(6, 2, 2)),
            *(
                x[:, 1, 1:],
                2 * x[:, ::2, ::3],
                torch.cat([x, -x, x], 1),
                F.pad(x, [1, 2, -1, 0], value=1.5),
                x.triu(-1),
                x,
            ),
        ],
        torch.randn(2, 3, 4),
        torch.randn(4),
        static=static,
    )


def test_a_slice_may_miss_a_piece_of_a_concatenation(check):
    check(
        lambda ops, a, b: 2 * ops.slice(ops.cat([a, b + ops.sum(b)]), [0, 0], [1, 3]),
        lambda a, _: 2 * a[:1],
        *torch.randn(2, 2, 3),
        static=True,
    )


def test_sizes_computed_at_run_time(check):
    def build(ops, x, n):
        columns = ops.cast(ops.mul(24, ops.reciprocal(n)), DataType.Int)
        rows = ops.reshape(x, [n, columns])
        return [
            ops.sum(rows, [1]),
            ops.slice(rows, [n - 1, 0], rows.shape()),
            ops.pad(x, [n, n - 3]),
            ops.iota(n, 5, 2),
        ]

    def reference(x, n):
        return [x.view(n, -1).sum(1), x.view(n, -1)[-1:], F.pad(x, [n, n - 3]), 5 + 2 * torch.arange(n)]

    for n in (4, 8, 2, 1):
        check(build, reference, torch.randn(24), n)


def test_indexing(check):
    check(
        lambda ops, x, ids, index, new, n: [
            *(
                ops.index_select(x + 1, ids, 1),
                ops.select(x, n, 0),
                ops.gather(x, index, 1),
                ops.scatter(x, index, new, 0),
            ),
            *(ops.scatter(x, index, 1.5, 0), ops.take_along_axis(x, ops.broadcast(ids, [True, False]), 1)),
            *(ops.index_put_accumulate(x, ids, ops.slice(x, [0, 0], [3, 6])), ops.embedding_fwd(index, x)),
            ops.embedding_fwd(ids, x, None, 2.0, 1.0),
        ],
        lambda x, ids, index, new, n: [
            *((x + 1)[:, ids], x[n], x.gather(1, index), x.scatter(0, index, new)),
            *(x.scatter(0, index, 1.5), x[:, ids], x.index_put([ids], x[:3], True), x[index]),
            F.embedding(ids, x.clone(), max_norm=2.0, norm_type=1.0),
        ],
        torch.randn(5, 6),
        torch.tensor([4, 0, 4]),
        torch.tensor([[0, 1, 2], [3, 4, 0]]),
        torch.randn(2, 3),
        -2,
    )


def test_random_numbers_have_their_distribution_and_follow_the_seed(define, device):
    x = torch.empty(100, 200, device=device)
    fd = define(
        lambda ops, x: [
            *(ops.uniform(2.0, 6.0, x.shape(), dtype=DataType.Double), ops.normal(3.0, 2.0, x.shape())),
            *(
                ops.rand_like(ops.cast(x, DataType.BFloat16)),
                ops.randn_like(x),
                ops.rand_like(x, rng_seed=1, rng_offset=2),
            ),
        ],
        [x],
    )
    torch.manual_seed(1)
    first, second = fd.execute([x]), fd.execute([x])
    moments = [(4, 4 / 12**0.5), (3, 2), (0.5, 12**-0.5), (0, 1), (0.5, 12**-0.5)]
    for sample, (mean, deviation) in zip(first, moments):
        assert abs(sample.float().mean() - mean) < 0.04 * deviation > abs(sample.float().std() - deviation)
    assert (
        first[2].max() < 1 and abs(torch.corrcoef(torch.stack([first[1].flatten(), first[3].flatten()]))[0, 1]) < 0.04
    )
    assert [torch.equal(a, b) for a, b in zip(first, second)] == [False] * 4 + [True]
    torch.manual_seed(1)
    torch.testing.assert_close(fd.execute([x]), first, rtol=0, atol=0)


def test_every_op_is_tested():
    text = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    tested = {*re.findall(r"ops\.(\w+)", text), *UNARY, *BINARY, *ON_INTEGERS, "batch_norm", "instance_norm"}
    assert not {name for name in dir(FusionDefinition().ops) if not name.startswith("_")} - tested
