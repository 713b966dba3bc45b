"""The Triton source of a launch: for each fusion, its programs, loops, reductions and stores."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from distfuse.compile.codegen.expressions import Emitter, Parameter, Signature, Term, held_as, literal
from distfuse.compile.extents import Extent, dot, product
from distfuse.compile.ir import Value
from distfuse.compile.ops import Kind, kind_of
from distfuse.compile.schedule.spaces import AXES, Mapped, stores_its_factor
from distfuse.compile.schedule.steps import Fusion, Launch, Schedule

# 32-bit indices are used below this, which leaves room for the masked lanes of the last tile.
NARROW_LIMIT = 2**31 - 2**24
HEADER = """import triton
import triton.language as tl

from distfuse.kernels import prelude as P
from distfuse.kernels.hashing import uniform
"""
COMBINE = {"sum": "{0} + {1}", "prod": "{0} * {1}", "max": "P.maximum({0}, {1})", "min": "P.minimum({0}, {1})"}
ACROSS = {
    "sum": "tl.sum({0}, {1}, keep_dims=True)",
    **{how: f"P.reduce_{how}({{0}}, {{1}})" for how in ("prod", "max", "min")},
}


@dataclass(frozen=True, eq=False)
class Kernel:
    """Holds no name from the user's program: only op names, numbers and names of our own."""

    name: str
    source: str
    parameters: tuple[Parameter, ...]
    programs: Extent
    warps: int
    stages: int


def index_bounds(launch: Launch, schedule: Schedule) -> list[Extent]:
    """Numbers that no index or offset in the kernel exceeds."""
    bounds = [value.numel for fusion in launch for value in fusion.values]
    for value in (value for fusion in launch for value in (*fusion.reads, *fusion.written)):
        layout = schedule.homes[value][1]
        bounds.append(dot((size - 1 for size in value.shape), layout.strides) + layout.offset)
    return list(dict.fromkeys(map(schedule.resolve, bounds)))


def generate_kernel(launch: Launch, schedule: Schedule, wide: bool) -> Kernel:
    wide = wide or any(isinstance(bound, int) and bound >= NARROW_LIMIT for bound in index_bounds(launch, schedule))
    signature, name = Signature(wide), _name(launch)
    emitters = [Emitter(fusion, schedule, signature) for fusion in launch]
    bodies = [_body(emitter) for emitter in emitters]
    entry = [f"program = tl.program_id(0){'.to(tl.int64)' * wide}"]
    helpers: list[str] = []
    start: Extent = 0
    for number, (emitter, body) in enumerate(zip(emitters, bodies)):
        end = start + product(emitter.fusion.tiling.programs(emitter.fusion.space))
        if len(launch) == 1:
            entry += body
        else:
            words = set(re.findall(r"\w+", "\n".join(body)))
            used = ", ".join(parameter.name for parameter in signature.parameters.values() if parameter.name in words)
            helpers.append(_function(f"part{number}", f"program, {used}", body))
            entry.append(f"if (program >= {emitter.integer(start).code}) & (program < {emitter.integer(end).code}):")
            entry.append(f"    part{number}(program - ({emitter.integer(start).code}), {used})")
        start = end
    parameters = tuple(signature.parameters.values())
    types = {"i32": ": tl.int32", "i64": ": tl.int64", "fp64": ": tl.float64"}
    declared = ", ".join(parameter.name + types.get(parameter.type, "") for parameter in parameters)
    source = "\n\n".join([HEADER, *helpers, _function(name, declared, entry)])
    return Kernel(name, source, parameters, start, launch[0].tiling.warps, launch[0].tiling.stages)


def _function(name: str, parameters: str, body: Sequence[str]) -> str:
    return "\n".join(["@triton.jit", f"def {name}({parameters}):", *(f"    {line}" for line in body), ""])


def _name(launch: Launch) -> str:
    """The ops that tell most about the kernel, for profilers."""
    dull = ("store", "constant", "cast", "add", "mul", "iota")
    values = [value for fusion in launch for value in fusion.values if kind_of(value) is not Kind.VIEW]
    names = Counter(value.attrs.get("how", value.op) for value in values)
    telling = [name for name in names if name not in dull] or [name for name in names if name not in dull[:2]]
    return "_".join(["fused", *(telling or ["copy"])[:4]])


def _body(emitter: Emitter) -> list[str]:
    fusion = emitter.fusion
    tiling, programs = fusion.tiling, fusion.tiling.programs(fusion.space)
    across = emitter.integer(programs[1]).code
    places = ("program", "0") if programs[1] == 1 else (f"program // ({across})", f"program % ({across})")
    for axis, name in enumerate(AXES):
        extent, block = fusion.space.extents[axis], tiling.block[axis]
        emitter.write(f"{name}_group = {places[axis]}")
        stride = (tiling.span or block) if axis == tiling.loop else block
        # Without a mask, Triton computes such a tile twice, once through reads of shared memory whose banks conflict.
        pinned = stride > block and stores_its_factor(fusion.members)
        if not isinstance(extent, int) or extent % stride or not extent or pinned:
            emitter.masks[name] = f"{name}_inside"
        if axis != tiling.loop:
            _enter_axis(emitter, axis, f"{name}_group * {block}")

    rounds = _rounds(fusion)
    for number in range(max(rounds.values()) + 1):
        members = [member for member in fusion.members if rounds[member.value] == number]
        for member in members:
            if tiling.loop not in member.spans and tiling.loop is not None:
                _compute(emitter, member)
        inside = [member for member in members if tiling.loop is None or tiling.loop in member.spans]
        if any(member.value in fusion.written or member.contracts is not None for member in inside):
            _sweep(emitter, inside)
    return emitter.lines


def _enter_axis(emitter: Emitter, axis: int, start: str) -> None:
    name, block = AXES[axis], emitter.fusion.tiling.block[axis]
    emitter.starts[name] = start
    emitter.write(f"{name} = {start} + {emitter.lanes(block, axis)}", [name])
    if name in emitter.masks:
        emitter.write(f"{name}_inside = {name} < {emitter.integer(emitter.fusion.space.extents[axis]).code}", [name])


def _rounds(fusion: Fusion) -> dict[Value, int]:
    """A value that needs a finished reduction waits for the next sweep over the reduced axis."""
    rounds: dict[Value, int] = {}
    for member in fusion.members:
        earlier = [rounds[value] + (value.op == "reduce") for value, _ in member.reads if value in rounds]
        rounds[member.value] = max(earlier, default=0)
    return rounds


def _sweep(emitter: Emitter, members: Sequence[Mapped]) -> None:
    loop, span = emitter.fusion.tiling.loop, emitter.fusion.tiling.span
    if loop is not None:
        emitter.loop_axis = AXES[loop]
        _enter_axis(emitter, loop, f"{AXES[loop]}_group * {span} + step" if span else "step")
    # Shared values first and in order, so that no expression recurses through more than one of them.
    needed = {member.value for member in members}
    for member in reversed(emitter.fusion.members):
        if member.value in needed and member.value not in emitter.reduced:
            needed.update(value for value, _ in member.reads)
    for member in emitter.fusion.members:
        if member.value in needed and member.value.op == "store":
            emitter.element(member.value, member.outer)
    totals = [(member, _compute(emitter, member)) for member in members]
    if loop is not None:
        end = emitter.integer(emitter.fusion.space.extents[loop]).code
        if span:
            end = (
                f"tl.minimum({span}, {end} - {AXES[loop]}_group * {span})" if AXES[loop] in emitter.masks else str(span)
            )
        end = f"tl.full([], 0, tl.int64) + {end}" if emitter.signature.wide else end
        tiling = emitter.fusion.tiling
        # Stages named at the loop also prefetch the loads that feed no product.
        stages = f", num_stages={tiling.stages}" if tiling.stages > 1 else ""
        emitter.close_loop(f"for step in tl.range(0, {end}, {tiling.block[loop]}{stages}):")
    for member, total in totals:
        if total is not None:
            _finish(emitter, member, total)


def _compute(emitter: Emitter, member: Mapped) -> Term | None:
    """Write one member's work on a tile. Gives its running total, if it adds up along the loop."""
    value, block = member.value, emitter.fusion.tiling.block
    shape = [block[axis] if axis in member.spans else 1 for axis in (0, 1)]
    axes = [AXES[axis] for axis in member.spans]
    if value.op == "store":
        if value in emitter.fusion.written:
            _store(emitter, value, member.outer, emitter.element(value, member.outer), shape, axes)
        return None
    tile = emitter.element(member.operand, member.inner)
    if value.op == "scatter":
        index = emitter.positions(value.args[2:], value, member.inner, None)
        _store(emitter, value, index, tile, shape, axes, atomic=value.attrs["accumulate"])
        return None
    assert member.contracts is not None
    looped, total = member.contracts == emitter.fusion.tiling.loop, f"total{emitter.fusion.members.index(member)}"
    mask = emitter.mask([AXES[member.contracts]])
    if value.op == "partial_matmul":
        factors, shape = _factors(emitter, member, tile)
        start, combined = literal(0, torch.float32, shape), f"P.dot({factors}, {{0}})"
    else:
        how = value.attrs["how"]
        start = literal(_identity(how, value.dtype), value.dtype, shape)
        lanes = (
            f"tl.where({mask}, {tile.code}, {literal(_identity(how, value.dtype), value.dtype)})" if mask else tile.code
        )
        combined = COMBINE[how].format("{0}", lanes) if looped else f"tl.broadcast_to({lanes}, {shape})"
    if not looped:
        _finish(emitter, member, emitter.let(combined.format(start), axes=AXES))
        return None
    emitter.write(f"{total} = {start}")
    emitter.write(f"{total} = {combined.format(total)}", AXES)
    return Term(total, frozenset([AXES[1 - member.contracts]]))


def _identity(how: str, dtype: torch.dtype) -> float:
    if how in ("sum", "prod"):
        return int(how == "prod")
    low, high = (-math.inf, math.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return low if how == "max" else high


def _thin_size(value: Value) -> int:
    size = value.shape[2 - value.attrs["tiled"]]
    assert isinstance(size, int)
    return size


def _factors(emitter: Emitter, member: Mapped, tile: Term) -> tuple[str, list[int]]:
    """The operands of a tile's product with the thin matrix, and its shape. The thin dimension comes last."""
    value, block, axis = member.value, emitter.fusion.tiling.block, member.contracts
    assert axis is not None
    tiled = value.attrs["tiled"]
    large = f"tl.broadcast_to({emitter.padded(tile, member.operand.dtype).raw}, {list(block)})"
    inner, padded = emitter.inner_index(_thin_size(value), 1 - axis)
    along = member.inner[1 - tiled]
    small = emitter.factor(value.args[1 - tiled], (inner, along) if tiled else (along, inner), AXES[axis]).raw
    if axis == 1:
        return f"{large}, tl.trans(tl.broadcast_to({small}, [{padded}, {block[1]}]))", [block[0], padded]
    return f"tl.trans({large}), tl.broadcast_to({small}, [{block[0]}, {padded}])", [block[1], padded]


def _finish(emitter: Emitter, member: Mapped, total: Term) -> None:
    value, block, axis = member.value, emitter.fusion.tiling.block, member.contracts
    assert axis is not None
    kept, shape = AXES[1 - axis], [1 if n == axis else size for n, size in enumerate(block)]
    axes, index = [kept], member.outer
    if value.op == "partial_matmul":
        inner, shape[axis] = emitter.inner_index(_thin_size(value), axis)
        axes, index = [kept, str(inner)], (inner, *index) if value.attrs["tiled"] else (*index, inner)
        result = Term(total.code if axis else f"tl.trans({total.code})", total.axes)
    else:
        code = ACROSS[value.attrs["how"]].format(total.code, axis)
        name = f"reduced{emitter.fusion.members.index(member)}"
        emitter.write(f"{name} = {code}.to({held_as(value.dtype)})", total.axes)
        result = Term(name, frozenset([kept]))
    if value.op == "reduce":
        emitter.reduced[value] = result
        if value in emitter.fusion.written:
            _store(emitter, value, index, result, shape, axes)
    elif emitter.fusion.tiling.adds_in_memory(member):
        _store(emitter, value, (0, *index), result, shape, axes, atomic=True)
    else:
        part = f"{AXES[axis]}_group * ({emitter.integer(product(value.shape[1:])).code})"
        _store(emitter, value, (0, *index), result, shape, axes, beyond=part)


def _store(
    emitter: Emitter,
    value: Value,
    index: Sequence[Extent],
    term: Term,
    shape: Sequence[int],
    axes: Sequence[str],
    beyond: str = "",
    atomic: bool = False,
) -> None:
    pointer = f"{emitter.address(value, tuple(index)).code}{' + ' * bool(beyond)}{beyond}"
    data, mask = emitter.in_own_dtype(term, value.dtype), emitter.mask(axes)
    arguments = f"{pointer} + tl.zeros({list(shape)}, tl.int32), {data}{f', mask={mask}' if mask else ''}"
    emitter.write(f'tl.atomic_add({arguments}, sem="relaxed")' if atomic else f"tl.store({arguments})", axes)
