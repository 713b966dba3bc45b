"""Random programs against eager PyTorch, on every executor: `python -m tests.trust.programs -h`."""

import argparse
import os
import sys
import warnings
from collections import Counter
from dataclasses import dataclass
from unittest import mock

import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

import distfuse
from tests.support import DEVICE, assert_as_eager
from tests.trust.building import build_for_gpu

EXECUTORS = ("triton", "reference") if DEVICE == "cuda" else ("interpreter", "reference")
# a and b are earlier values, d and e dimensions of a, and k is 1, 2 or 3.
VIEWS = (
    *("{a}.transpose({d}, {e})", "{a}.flip({d})", "{a}.unsqueeze({d})", "{a}.flatten({d})", "{a}.select({d}, -{k})"),
    *("{a}[..., {k}:]", "{a}[:-{k}]", "{a}[..., 1::{k}]", "{a}[::{k}]", "{a}.chunk(2, {d})[1]", "{a}.roll({k}, {d})"),
    *("{a}.unsqueeze(0).expand({k}, *{a}.shape)", "{a}.reshape({a}.shape[::-1])", "{a}.unflatten({d}, (2, -1))"),
    *("{a}.diagonal({k} - 2, {d}, {e})", "{a}.unfold({d}, 2, {k})", "{a}.repeat_interleave({k}, {d})", "{a}.tril()"),
    *("{a}.transpose({d}, {e}).contiguous()", "{a}.detach()"),
)
ARITHMETIC = (
    *("{a} + {b}", "{a} * {b}", "{a} - {b} * {k}", "{a}.maximum({b})", "torch.where({a} > 0, {a}, {b})", "-{a}"),
    *("{a}.tanh()", "{a}.relu()", "{a} / {k}", "{a} * {a}.shape[{d}]", "{a}.masked_fill({b} < 0, 2)", "{a} + 1"),
    *("{a} * {b}.sum()", "{a} + torch.arange({a}.shape[-1], device={a}.device)", "{a} @ {b}.mT", "{a}.mT @ {b}"),
)
REDUCTIONS = (
    *("{a}.sum({d})", "{a}.sum(({d}, {e}))", "{a}.amax({d}, keepdim=True)", "{a} - {a}.sum({d}, keepdim=True)"),
    *("{a}.softmax({d})", "{a}.min({d})[0]", "{a}.mean({d})", "{a}.cumsum({d})", "{a} * {a}.amin({d}).sum()"),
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
)
WRITES = (
    *("{a}.add_({b} * 1)", "{a}.mul_({k})", "{a}[..., ::2].fill_(1)", "{a}.select({d}, 0).zero_()"),
    *("{a}.copy_({b}.flip(0))", "{a}[1:].sub_({b}[:-1] * 2)", "{a}.masked_fill_({b} > 0, -1)"),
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
_PATIENT = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}


@dataclass(frozen=True)
class Program:
    """`steps` that eager refuses at one of the `sizes` are left out."""

    steps: list
    shapes: list
    sizes: list
    dtype: torch.dtype
    tracked: bool
    special: bool

    def arguments(self, n, m):
        def tensor(shape):
            # Small integers and quarters add and multiply without rounding, and tie often.
            x = torch.randint(-1, 2, shape) if self.dtype == torch.bfloat16 else torch.randint(-8, 9, shape) / 4
            x = x.to(DEVICE, self.dtype)
            if self.special:
                x.view(-1)[torch.randint(x.numel(), (2,))] = torch.tensor([torch.nan, -torch.inf]).to(x)
            return x.requires_grad_(self.tracked and not self.special)

        tensors = [tensor(eval(shape, {"n": n, "m": m})) for shape in self.shapes]
        return torch.randint(100, (5,), device=DEVICE), tensor((5, 72)), tensor((72, 5)), *tensors

    def source(self):
        names, lines = [f"x{n}" for n in range(len(self.shapes))], []
        head = f"def function(ids, down, up, {', '.join(names)}):"
        for template, a, b, d, e, k in self.steps:
            for other in range(3):
                chosen = {"a": names[-1 - a % len(names)], "b": names[-1 - (b + other) % len(names)]}
                line = f"v{len(lines)} = {template.format(**chosen, d=d, e=e, k=k)}"
                if self._runs(_text(head, [*lines, line])):
                    names, lines = [*names, f"v{len(lines)}"], [*lines, line]
                    break
        return _text(head, lines) if lines else None

    def _runs(self, source):
        try:
            for sizes in self.sizes:
                results = _defined(source)(*self.arguments(*sizes))
                if any(x.numel() > 20_000 or x.dim() > 5 for x in results):
                    return False
                if roots := [x.sum() for x in results if x.requires_grad]:
                    torch.autograd.backward(roots)
        except (RuntimeError, IndexError, ValueError):
            return False
        return True


def _text(head, lines):
    names = [f"v{n}" for n in range(len(lines))]
    unused = [name for n, name in enumerate(names) if not any(name in line for line in lines[n + 1 :]) or n == 2]
    return "\n    ".join([head, *lines, f"return {', '.join(unused)},"])


def _defined(source):
    names = {"torch": torch, "F": F}
    exec(source, names)
    return names["function"]


def _programs(kinds, shapes, dtypes, special):
    template = st.sampled_from(kinds).flatmap(st.sampled_from)
    earlier, dim = st.sampled_from([0, 0, 0, 1, 1, 2, 3, 5]), st.sampled_from([0, -1, 1, -2])
    return st.builds(
        Program,
        st.lists(st.tuples(template, earlier, earlier, dim, dim, st.integers(1, 3)), min_size=6, max_size=14),
        st.lists(st.sampled_from(shapes), min_size=2, max_size=3),
        st.lists(st.sampled_from(SIZES), min_size=1, max_size=3, unique=True),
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
    "thin": _programs([LINEARS], WIDE_SHAPES, [torch.bfloat16], [False]),
}


def check(program, for_gpu=False):
    if (source := program.source()) is None:
        return False
    makers = [lambda sizes=sizes: program.arguments(*sizes) for sizes in program.sizes]
    for executor in EXECUTORS:
        try:
            with mock.patch.dict(os.environ, DISTFUSE_EXECUTOR=executor):
                assert_as_eager(_defined(source), *makers)
                if for_gpu and executor == "interpreter":
                    compiled = distfuse.jit(_defined(source), strict=True)
                    for make in makers:
                        compiled(*make())
                    build_for_gpu(compiled)
        except Exception as error:
            facts = program.shapes, program.sizes, program.dtype, program.tracked, program.special
            error.add_note(f"On {executor}, with {facts}:\n{source}")
            raise
    return True


def explore(family, count, first_seed, visit):
    """Without shrinking, as each attempt compiles."""

    @seed(first_seed)
    @settings(max_examples=count, phases=[Phase.generate], **_PATIENT)
    @given(FAMILIES[family])
    def run(program):
        visit(program)

    run()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", choices=FAMILIES, default="general")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--build", action="store_true", help="without a GPU, compile the kernels for sm_90 too")
    options, counts = parser.parse_args(), Counter()
    warnings.simplefilter("ignore")

    def visit(program):
        try:
            outcome = "agreed" if check(program, options.build) else "empty"
            print(outcome, flush=True)
        except Exception as error:
            outcome = "FAILED"
            print(f"FAILED {type(error).__name__}: {str(error)[:500]}", *error.__notes__, sep="\n", flush=True)
        counts[outcome] += 1
        torch.compiler.reset()

    explore(options.family, options.count, options.seed, visit)
    print(dict(counts))
    return bool(counts["FAILED"])


if __name__ == "__main__":
    sys.exit(main())
