"""New tensors: filled, counting and random."""

from __future__ import annotations

import math
from typing import Any

import torch

from distfuse.compile import ops, tensors
from distfuse.compile.extents import Shape
from distfuse.compile.ir import Value
from distfuse.compile.tensors import add, apply, mul, sub, to
from distfuse.nvfuser.definition import Ref, Typed, dtype_of
from distfuse.nvfuser.dtypes import category, widened
from distfuse.nvfuser.sizes import Scalar
from distfuse.nvfuser.table import Context, Vector, need, row

# Odd, so that different offsets give different seeds: 2**64 over the golden ratio, as a signed integer.
_STRIDE = -0x61C8864680B583EB


@row(lambda shape, fill_value, dtype: (len(shape), dtype or dtype_of(fill_value)))
def full(at: Context, shape: Vector, fill_value: Scalar, dtype: torch.dtype | None = None) -> Value:
    return tensors.expand(at.value(fill_value, at.dtype), at.shape(shape))


def _iota_type(_length: Any, _start: Any, _step: Any, dtype: torch.dtype | None) -> Typed:
    need(dtype is None or category(dtype) in (1, 2), f"dtype must be an integer or a float, not {dtype}")
    return 1, dtype or torch.int64


@row(_iota_type)
def iota(
    at: Context,
    length: Scalar,
    start: Scalar | None = None,
    step: Scalar | None = None,
    dtype: torch.dtype | None = None,
) -> Value:
    exact = torch.float64 if at.dtype.is_floating_point else torch.int64
    count = to(ops.iota(size=at.shape([length])[0]), exact)
    count = mul(count, at.value(step, exact)) if step else count
    return add(count, at.value(start, exact)) if start else count


def _seed(at: Context, seed: Scalar | None, offset: Scalar | None) -> Value:
    if seed is None or offset is None:
        return tensors.draw_seed()
    return add(at.value(seed, torch.int64), mul(at.value(offset, torch.int64), _STRIDE))


def _unit(shape: Shape, seed: Value, dtype: torch.dtype) -> Value:
    """In [0, 1), also once rounded to `dtype`."""
    coarse = tensors.uniform(shape, seed)
    if dtype == torch.float64:
        return add(to(coarse, dtype), mul(to(tensors.uniform(shape, mul(add(seed, 1), _STRIDE)), dtype), 2.0**-24))
    steps = 2 / torch.finfo(dtype).eps
    return coarse if dtype == torch.float32 else mul(apply("floor", mul(coarse, steps)), 1 / steps)


def _gaussian(shape: Shape, seed: Value, dtype: torch.dtype) -> Value:
    """By the Box-Muller transform."""
    radius, angle = (_unit(shape, key, widened(dtype)) for key in (seed, mul(add(seed, 2), _STRIDE)))
    return mul(apply("sqrt", mul(apply("log", sub(1, radius)), -2)), apply("cos", mul(angle, 2 * math.pi)))


def _random_type(rank: int, seed: Any, offset: Any, dtype: torch.dtype) -> Typed:
    need((seed is None) == (offset is None), "rng_seed and rng_offset must be given together")
    need(dtype.is_floating_point, f"random numbers must be floats, not {dtype}")
    return rank, dtype


def _shaped_type(_a: Any, _b: Any, shape: Any, dtype: torch.dtype | None, seed: Any, offset: Any) -> Typed:
    return _random_type(len(shape), seed, offset, dtype or torch.float32)


def _like_type(arg: Ref, seed: Any, offset: Any) -> Typed:
    return _random_type(arg.rank, seed, offset, arg.dtype)


@row(_shaped_type)
def uniform(
    at: Context,
    minval: Scalar,
    maxval: Scalar,
    shape: Vector,
    dtype: torch.dtype | None = None,
    rng_seed: Scalar | None = None,
    rng_offset: Scalar | None = None,
) -> Value:
    """In [minval, maxval). As in torch, a number that is rounded up to `maxval` becomes `minval`."""
    wide = widened(at.dtype)
    low, high = (at.value(bound, wide) for bound in (minval, maxval))
    drawn = add(mul(_unit(at.shape(shape), _seed(at, rng_seed, rng_offset), wide), sub(high, low)), low)
    drawn, low, high = (to(to(x, at.dtype), wide) for x in (drawn, low, high))
    return tensors.where(apply("eq", drawn, high), low, drawn)


@row(_shaped_type)
def normal(
    at: Context,
    mean: Scalar,
    std: Scalar,
    shape: Vector,
    dtype: torch.dtype | None = None,
    rng_seed: Scalar | None = None,
    rng_offset: Scalar | None = None,
) -> Value:
    centre, spread = (at.value(number, widened(at.dtype)) for number in (mean, std))
    return add(mul(_gaussian(at.shape(shape), _seed(at, rng_seed, rng_offset), at.dtype), spread), centre)


@row(_like_type)
def rand_like(at: Context, arg: Value, rng_seed: Scalar | None = None, rng_offset: Scalar | None = None) -> Value:
    return _unit(arg.shape, _seed(at, rng_seed, rng_offset), arg.dtype)


@row(_like_type)
def randn_like(at: Context, arg: Value, rng_seed: Scalar | None = None, rng_offset: Scalar | None = None) -> Value:
    return _gaussian(arg.shape, _seed(at, rng_seed, rng_offset), arg.dtype)
