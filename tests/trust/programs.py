"""Random programs against eager PyTorch, on every executor: `python -m tests.trust.programs -h`."""

import argparse
import functools
import hashlib
import itertools
import os
import sys
from dataclasses import dataclass, replace
from unittest import mock

import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

import distfuse
from distfuse.compile.pipeline import generate
from tests.support import DEVICE, TOLERANCE, observe
from tests.trust import hunting
from tests.trust.building import build_for_gpu

KERNELS = "triton" if DEVICE == "cuda" else "interpreter"
BATCH = 100  # Examples from one run of Hypothesis.
# a and b are earlier values, d and e dimensions of a, and k is 1, 2 or 3.
VIEWS = (
    *("{a}.transpose({d}, {e})", "{a}.flip({d})", "{a}.unsqueeze({d})", "{a}.flatten({d})", "{a}.select({d}, -{k})"),
    *("{a}[..., {k}:]", "{a}[:-{k}]", "{a}[..., 1::{k}]", "{a}[::{k}]", "{a}.chunk(2, {d})[1]", "{a}.roll({k}, {d})"),
    *("{a}.unsqueeze(0).expand({k}, *{a}.shape)", "{a}.reshape({a}.shape[::-1])", "{a}.unflatten({d}, (2, -1))"),
    *("{a}.diagonal({k} - 2, {d}, {e})", "{a}.unfold({d}, 2, {k})", "{a}.repeat_interleave({k}, {d})", "{a}.tril()"),
    *("{a}.transpose({d}, {e}).contiguous()", "{a}.detach()", "{a}.movedim({d}, {e})"),
    *("{a}.split({k}, {d})[-1]", "{a}.repeat({k}, *[1] * {a}.dim())", "{a}.narrow({d}, {k}, 1)", "{a}[{k}:{k}]"),
)
ARITHMETIC = (
    *("{a} + {b}", "{a} * {b}", "{a} - {b} * {k}", "{a}.maximum({b})", "torch.where({a} > 0, {a}, {b})", "-{a}"),
    *("{a}.tanh()", "{a}.relu()", "{a} / {k}", "{a} * {a}.shape[{d}]", "{a}.masked_fill({b} < 0, 2)", "{a} + 1"),
    *("{a} * {b}.sum()", "{a} + torch.arange({a}.shape[-1], device={a}.device)", "{a} @ {b}.mT", "{a}.mT @ {b}"),
    *("{a}.clamp(-1, {k})", "({a} > {b}) * {a}", "{a}.abs()", "{a}.double().to({a}.dtype)", "{a}.sign() - {b}"),
)
REDUCTIONS = (
    *("{a}.sum({d})", "{a}.sum(({d}, {e}))", "{a}.amax({d}, keepdim=True)", "{a} - {a}.sum({d}, keepdim=True)"),
    *("{a}.softmax({d})", "{a}.min({d})[0]", "{a}.mean({d})", "{a}.cumsum({d})", "{a} * {a}.amin({d}).sum()"),
    *("{a}.argmax({d}) + {b}", "({a} > 0).any({d}) * {b}", "{a}.logsumexp({d})", "{a}.var({d}, correction=0)"),
)
JOINS = (
    *("torch.cat([{a}, {b}], {d})", "torch.cat([{a}, {a} * 2, {b}], {d})", "torch.stack([{a}, {b}], {d})"),
    *("F.pad({a}, ({k}, -1), value=0.5)", "F.pad({a}, (0, {k}, {k}, 0))", "torch.cat({a}.chunk(2, {d})[::-1], {d})"),
    *("F.pad({a}, ({k}, 0)) + F.pad({b}, (0, {k}))", "torch.cat([{a}] * 7, {d})"),
)
INDEXING = (
    *("{a}.index_select({d}, ids % {a}.shape[{d}])", "{a}[ids % {a}.shape[0] - 1]", "{a}[..., ids % {a}.shape[-1]]"),
    *("{a}.gather({d}, {a}.argmax({d}, keepdim=True))", "{a}.scatter({d}, {a}.argmin({d}, keepdim=True), 3.0)"),
    "{a}.index_add({d}, torch.arange({a}.shape[{d}], device={a}.device) // 2, {b})",
    "{a}.scatter_add({d}, ({b} > 0).long(), {b})",
    *("{a}.index_put((ids % {a}.shape[0],), {b}[0], accumulate=True)", "{a}.index_fill({d}, ids % {a}.shape[{d}], 2)"),
)
WRITES = (
    *("{a}.add_({b} * 1)", "{a}.mul_({k})", "{a}[..., ::2].fill_(1)", "{a}.select({d}, 0).zero_()"),
    *("{a}.copy_({b}.flip(0))", "{a}[1:].sub_({b}[:-1] * 2)", "{a}.masked_fill_({b} > 0, -1)"),
    *("{a}.index_put_(({b} > 0,), {b}.sum())", "{a}.mul_({b}.flip({d}))", "{a}.diagonal(0, {d}, {e}).add_({k})"),
)
WHOLE_NUMBERS = (
    *("{a} + {b}", "{a} * {b}", "{a} - {k}", "{a} // ({k} - 4)", "{a} % {k}", "{a} & {b}", "{a} ^ {b}", "~{a}"),
    *(
        "{a} < {b}",
        "{a} == {k}",
        "{a}.maximum({b})",
        "torch.where({a} > 0, {a}, {b})",
        "{a} + 0 << {k}",
        "{a} + 0 >> {k}",
    ),
    *("{a}.to(torch.int8)", "{a}.long()", "{a}.bool()", "{a}.to(torch.uint8)", "{a} * {a}.shape[{d}]", "{a}.abs()"),
    *("{a}.sum({d})", "{a}.amax({d}, keepdim=True)", "{a}.any({d})", "{a}.all({d}, keepdim=True)", "{a}.prod({d})"),
    *("{a}.argmin({d})", "{a}.max({d})[1]", "{a}.cumsum({d})", "{a}.gather({d}, {b}.long() % {a}.shape[{d}])"),
)
LINEARS = (
    *("{a} @ down.T", "{a} @ down.T @ up.T", "{a} + 2 * ({b} @ down.T @ up.T)", "({a} * 0.5) @ up", "{a} @ up.T"),
    *("{a} + {b}", "{a} * {b}", "{a}.relu()", "{a}.sum({d})", "{a}.transpose({d}, {e})", "{a}[..., {k}:]", "{a}[1:]"),
    *("torch.cat([{a}, {b}], {d})", "{a}.flip({d})", "{a}.mT @ {b}", "{a}.flatten(0, 1)", "F.pad({a}, (0, 0, {k}, 1))"),
    *("{a} @ down.T @ up.T * {b}", "{a}.unflatten(-1, (2, -1))", "{a}.float().sum({d}, keepdim=True).to({a}.dtype)"),
)
SHAPES = ("n, m", "m, n", "n, 1", "m,", "n, 6, m", "n, n", "6, m", "n, m", "2, n, m")
WIDE_SHAPES = ("n, 72", "2, n, 72", "n, 72", "72,")
SIZES = ((5, 6), (7, 3), (2, 37), (33, 8), (1, 4), (19, 2), (4, 70))
# Many tiles along one axis or both, rows too long to hold, and reductions that are split.
LONG_SIZES = ((300, 33), (3, 17000), (2, 9001), (1030, 5), (65, 130), (5, 6))
# How an argument lies in memory. An alias is a view of the argument before it.
LAYOUTS = ("dense", "dense", "dense", "transposed", "strided", "offset", "expanded", "alias")
# What distfuse, or torch's tracer, says that it cannot compile. Any other refusal is a failure.
DECLINED = (
    "writes to windows of `unfold`",
    "writes through `expand`",
    "stage 'traced' failed: RuntimeError: as_strided_scatter",  # A write to arguments that overlap and have gaps.
    "Dynamo could not capture it: Dimension out of range",  # Eager rolls an empty tensor along any dimension.
    "got IndexError('list assignment index out of range')",  # torch 2.11 cannot trace a split of an empty dimension.
    "memory with a history of its own",
    "of an argument that is expanded",
    "a tensor being mutated that has internal overlap",
)
_PATIENT = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}


@dataclass(frozen=True)
class Program:
    """`steps` that eager refuses at one of the `sizes` are left out. `inputs` have a shape and a layout."""

    steps: list
    inputs: list
    sizes: list
    dtype: torch.dtype
    tracked: bool
    special: bool

    def arguments(self, n, m, device=DEVICE, widened=False):
        """The numbers are drawn on the CPU, so that every device gets the same."""
        floats = self.dtype.is_floating_point

        def tensor(shape, layout="dense", before=None):
            if layout == "alias" and before is not None:
                return before[1:] if len(before) > 2 else before
            room = {"transposed": shape[::-1], "strided": (*shape, 2), "offset": (2, *shape), "expanded": shape[1:]}
            room = room.get(layout, shape)
            # Small integers and quarters add and multiply without rounding, and tie often.
            x = torch.randint(-1, 2, room) if self.dtype == torch.bfloat16 else torch.randint(-8, 9, room)
            x = (x / 4 if self.dtype in (torch.float32, torch.float64) else x).to(self.dtype)
            if self.special:
                x.view(-1)[torch.randint(x.numel(), (2,))] = torch.tensor([torch.nan, -torch.inf]).to(x)
            x = x.to(device, torch.float64 if widened else self.dtype)
            x = x.permute(*reversed(range(x.dim()))) if layout == "transposed" else x
            x = x[..., 0] if layout == "strided" else x[1] if layout == "offset" else x.expand(shape)
            return x.detach().requires_grad_(self.tracked and floats and not self.special)

        tensors = [None]
        for shape, layout in self.inputs:
            tensors.append(tensor(eval(shape, {"n": n, "m": m}), layout, tensors[-1]))
        return torch.randint(100, (5,)).to(device), tensor((5, 72)), tensor((72, 5)), *tensors[1:]

    def facts(self):
        return f"Program([], {self.inputs}, {self.sizes}, {self.dtype}, {self.tracked}, {self.special})"

    def source(self):
        """Steps are tried on the CPU, which raises where a GPU asserts and is then lost to the process.

        A GPU also lacks a few ops, such as products of integers. Only a program with one of those is built there again.
        """
        source = self._source(["cpu"])
        if source and DEVICE != "cpu" and not self._runs(source, None, DEVICE):
            return self._source(["cpu", DEVICE])
        return source

    def _source(self, devices):
        names, lines = [f"x{n}" for n in range(len(self.inputs))], []
        head = f"def function(ids, down, up, {', '.join(names)}):"
        for template, a, b, d, e, k in self.steps:
            for other in range(3 if "{b}" in template else 1):
                chosen = {"a": names[-1 - a % len(names)], "b": names[-1 - (b + other) % len(names)]}
                line = f"v{len(lines)} = {template.format(**chosen, d=d, e=e, k=k)}"
                text, written = _text(head, [*lines, line]), chosen["a"] if template in WRITES else None
                if all(self._runs(text, written, device) for device in devices):
                    names, lines = [*names, f"v{len(lines)}"], [*lines, line]
                    break
        return _text(head, lines) if lines else None

    def _runs(self, source, written, device):
        def arguments(number, sizes):
            # As `check` does: whether an index is in range depends on the data.
            torch.default_generator.manual_seed(number)
            return self.arguments(*sizes, device)

        shortened = [(min(n, 70), min(m, 70)) for n, m in self.sizes]
        try:
            for number, sizes in dict.fromkeys([*enumerate(shortened), *enumerate(self.sizes)]):
                # What a write does is not defined where elements share their memory.
                if written and _repeats(
                    _defined(source.replace("return", f"return {written} #"))(*arguments(number, sizes))
                ):
                    return False
                results = _defined(source)(*arguments(number, sizes))
                if any(x.numel() > self._most_elements(*sizes) or x.dim() > 5 for x in results):
                    return False
                if roots := [x.sum() for x in results if x.requires_grad]:
                    torch.autograd.backward(roots)
            if device != "cpu":
                torch.cuda.synchronize()
        except torch.AcceleratorError as error:
            error.add_note(f"In eager, for\n{self.facts()}\n{source}")
            raise
        except (RuntimeError, IndexError, ValueError, ZeroDivisionError, TypeError):
            return False
        return True

    def _most_elements(self, n, m):
        """Long sizes are tried shortened first, where what grows with a length's square is still small."""
        long = max(map(max, self.sizes)) > 70 and self.inputs[0][0] not in WIDE_SHAPES
        return 14 * n * m if long else max(20_000, 300 * n)


def _repeats(x):
    """Whether two elements of it, or of what it is a view of, have one address."""
    places = torch.arange(x.untyped_storage().nbytes() // x.element_size())
    return any(
        len(places.as_strided(y.shape, y.stride(), y.storage_offset()).unique()) < y.numel()
        for y in (x, x._base)
        if y is not None and y.numel()
    )


def _text(head, lines):
    names = [f"v{n}" for n in range(len(lines))]
    unused = [name for n, name in enumerate(names) if not any(name in line for line in lines[n + 1 :]) or n == 2]
    return "\n    ".join([head, *lines, f"return {', '.join(unused)},"])


@functools.lru_cache(8)
def _defined(source):
    names = {"torch": torch, "F": F}
    exec(source, names)
    return names["function"]


def _programs(kinds, shapes, dtypes, special, sizes=SIZES):
    template = st.sampled_from(kinds).flatmap(st.sampled_from)
    earlier, dim = st.sampled_from([0, 0, 0, 1, 1, 2, 3, 5]), st.sampled_from([0, -1, 1, -2])
    return st.builds(
        Program,
        st.lists(st.tuples(template, earlier, earlier, dim, dim, st.integers(1, 3)), min_size=6, max_size=14),
        st.lists(st.tuples(st.sampled_from(shapes), st.sampled_from(LAYOUTS)), min_size=2, max_size=3),
        st.lists(st.sampled_from(sizes), min_size=1, max_size=3, unique=True),
        st.sampled_from(dtypes),
        st.sampled_from([True, True, False]),
        st.sampled_from(special),
    )


FAMILIES = {
    "general": _programs(
        [VIEWS, VIEWS, ARITHMETIC, REDUCTIONS, JOINS, INDEXING, WRITES],
        SHAPES,
        [torch.float32, torch.float64],
        [False, False, False, True],
    ),
    "long": _programs(
        [VIEWS, ARITHMETIC, REDUCTIONS, REDUCTIONS, JOINS, INDEXING, WRITES],
        ("n, m", "m, n", "n, 1", "m,", "2, n, m", "n, m"),
        [torch.float64],
        [False, False, False, True],
        LONG_SIZES,
    ),
    "halves": _programs(
        [VIEWS, ARITHMETIC, ARITHMETIC, REDUCTIONS, JOINS, INDEXING, WRITES],
        SHAPES,
        [torch.bfloat16, torch.float16],
        [False, False, False, True],
    ),
    "thin": _programs([LINEARS], WIDE_SHAPES, [torch.bfloat16], [False]),
    "long-thin": _programs([LINEARS], WIDE_SHAPES, [torch.bfloat16], [False], ((150, 1), (259, 1), (128, 1), (5, 1))),
    "integers": _programs(
        [VIEWS, WHOLE_NUMBERS, WHOLE_NUMBERS, JOINS, INDEXING, WRITES],
        SHAPES,
        [torch.int64, torch.int32, torch.int8, torch.bool],
        [False],
    ),
}


def _switch_to_reference(compiled):
    """Only code generation depends on the executor, so nothing is traced or scheduled again."""

    def regenerated(plan):
        return plan and generate(plan.schedule, replace(plan.target, executor="reference"))

    for graph in (compilation.graphs[0] for compilation in compiled._distfuse_log.compilations):
        program = replace(
            graph.program, forward=regenerated(graph.program.forward), backward=regenerated(graph.program.backward)
        )
        graph.__init__(program, graph.convention, graph.device)


def _size(x):
    return max(1, float(x.detach().nan_to_num(0, 0, 0).abs().max())) if x.is_floating_point() and x.numel() else 1


def _assert_same(got, want):
    tolerance = max(TOLERANCE.get(x.dtype, 0) for x in want if torch.is_tensor(x))
    for number, (a, b) in enumerate(zip(got, want, strict=True)):
        if not torch.is_tensor(b):
            assert a == b, f"observation {number} is {a}, not {b}"
            continue
        close, name = tolerance * b.is_floating_point(), f"observation {number}: {{}}".format
        torch.testing.assert_close(a, b, rtol=close, atol=close * _size(b), equal_nan=True, msg=name)


def _overflows(want, exact):
    """Eager then subtracts infinities, where a kernel still has the numbers in float32."""
    return any((c.isfinite() & ~b.isfinite()).any() for b, c in zip(want, exact, strict=True) if torch.is_tensor(b))


def assert_right_where_finite(got, want, exact):
    """Each element is eager's, or float64's rounded, or else it is not finite and neither is eager's."""

    def expected(a, b, c):
        if not torch.is_tensor(b) or not torch.is_tensor(a) or (a.shape, a.dtype) != (b.shape, b.dtype):
            return b
        c, close = c.to(b.dtype), TOLERANCE[torch.float16] * b.is_floating_point()
        right = torch.isclose(a, c, close, close * _size(c), equal_nan=True) if close else a == c
        return torch.where(right | ~(a.isfinite() | b.isfinite()), a, b)

    _assert_same(got, [expected(*sides) for sides in zip(got, want, exact, strict=True)])


def check(program, source, for_gpu=False):
    """One compiled function is called at each of the sizes in turn, and only then compared."""

    def observed(function, widened=False):
        makers = (functools.partial(program.arguments, *sizes, widened=widened) for sizes in program.sizes)
        return [observe(function, make, n) for n, make in enumerate(makers)]

    want, compiled = observed(_defined(source)), distfuse.jit(_defined(source), strict=True)
    exact, outcome = functools.cache(lambda: observed(_defined(source), widened=True)), "agreed"
    for executor in (KERNELS, "reference"):
        try:
            with mock.patch.dict(os.environ, DISTFUSE_EXECUTOR=executor):
                if executor == "reference":
                    _switch_to_reference(compiled)
                for number, got in enumerate(observed(compiled)):
                    try:
                        _assert_same(got, want[number])
                    except AssertionError:
                        if program.dtype != torch.float16 or not _overflows(want[number], exact()[number]):
                            raise
                        assert_right_where_finite(got, want[number], exact()[number])
                        outcome = "agreed with float64 where eager overflows"
                if for_gpu and executor == "interpreter":
                    build_for_gpu(compiled)
        except Exception as error:
            if isinstance(error, distfuse.CompileError) and any(reason in str(error) for reason in DECLINED):
                return "declined"
            error.add_note(f"On the executor {executor}")
            raise
    record = compiled._distfuse_log
    outside = [*record.fallbacks, *record.graph_breaks]
    assert record.compilations and not outside, outside
    return outcome


def drawn(strategy, count, first_seed):
    """Without shrinking, as each attempt compiles."""
    examples = []

    @seed(first_seed)
    @settings(max_examples=count, phases=[Phase.generate], **_PATIENT)
    @given(strategy)
    def run(example):
        examples.append(example)

    run()
    return examples


def items_of(case, for_gpu=False):
    family, count, first_seed = case
    # Hypothesis follows an example with several that differ from it in little.
    unlike = {program.facts(): program for program in drawn(FAMILIES[family], count, first_seed)}
    for program in unlike.values():
        if source := program.source():
            text = f"{program.facts()}\n{source}"
            key = f"{family}-programs {hashlib.sha256(text.encode()).hexdigest()[:16]}"
            yield key, text, functools.partial(check, program, source, for_gpu)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=["general", "thin", "general", "integers"])
    parser.add_argument("--count", type=int, default=1000, help="distinct programs")
    parser.add_argument("--build", action="store_true", help="without a GPU, compile the kernels for sm_90 too")
    hunting.add_options(parser)
    options = parser.parse_args()
    cases = ((family, BATCH, f"{options.seed} {n}") for n, family in enumerate(itertools.cycle(options.families)))
    counts = hunting.hunt(cases, functools.partial(items_of, for_gpu=options.build), options, options.count)
    return bool(counts[hunting.FAILED])


if __name__ == "__main__":
    sys.exit(main())
