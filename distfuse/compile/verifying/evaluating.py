"""Runs a whole graph in one float dtype, with no rounding to any other, and without a trace outside.

Two graphs that compute the same then agree almost to the last bit, and so decide alike at comparisons. For that, and
for the program around them, some ops are not what they seem:

- Random ops draw from seeds that depend on their place in the user's program, and leave torch's generator as it was.
- Collectives and ops with side effects never run. Their results are made from their operands, on this rank alone.
- Of equal scores, `topk` picks the first. Of equal indices, a scatter keeps the last.
"""

from __future__ import annotations

import math
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from distfuse.compile import ops, tensors
from distfuse.compile.evaluator import FLOATS, Evaluator, held_as
from distfuse.compile.extents import Polynomial
from distfuse.compile.ir import Graph, Value
from distfuse.compile.library import LIBRARY
from distfuse.compile.library.grouped import GROUPED_MATMUL, GROUPED_OUTER
from distfuse.compile.library.table import apply_rule
from distfuse.compile.runtime.memory import conform
from distfuse.internals.torch_api import tree_leaves


def _topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Tensor]:
    return [part.narrow(dim, 0, k) if x.dim() else part for part in x.sort(dim=dim, descending=largest, stable=True)]


def grouped_mm(a: Tensor, b: Tensor, offs: Tensor, bias: None = None, out_dtype: Any = None) -> Sequence[Any]:
    if a.dim() == 3:
        return [grouped_mm(b.T, a.mT, offs)[0].T] if b.dim() == 2 else [a @ b]
    if b.dim() == 2:
        return GROUPED_OUTER.reference(a.T, b, offs)
    return GROUPED_MATMUL.reference(a, b, offs, transposed=False)


# Calls that rewrites replace, and that torch leaves open or cannot do in float64.
CALL_REFERENCES: dict[str, Callable[..., Any]] = {"aten.topk.default": _topk, "aten._grouped_mm.default": grouped_mm}


class Evaluation(Evaluator):
    """One run. Afterwards `narrow` has the dtypes of the calls that could run only in their own."""

    def __init__(self, sizes: Mapping[str, int], device: torch.device, dtype: torch.dtype = torch.float64) -> None:
        # What tiling would cut into partial results is one part.
        super().__init__(defaultdict(lambda: 1, sizes), device, dtype, rounds=False)
        self.narrow: set[torch.dtype] = set()
        self._numbers: dict[Value, Any] = {}
        self._draws: Counter[object] = Counter()
        self._seeds: dict[int, int] = {}

    def outputs(
        self, graph: Graph, inputs: Sequence[Any], observe: Callable[[Value, Any], None] = lambda *_: None
    ) -> list[Tensor | None]:
        known: dict[Value, Any] = dict(zip(graph.inputs, inputs, strict=True))
        for value in self.run(graph.values[len(graph.inputs) :], known, graph.outputs):
            observe(value, known[value])
        return [None if output.op == "call" else self.held(known[output]) for output in graph.outputs]

    def compute(self, value: Value, operands: list[Any]) -> Any:
        if value.op == "call":
            return self._call(value, operands)
        if value.op in LIBRARY:
            return apply_rule(LIBRARY[value.op].reference, value, operands)
        if value.op == "item":
            return operands[0][value.attrs["index"]]
        if (number := self._number(value)) is not None:
            scalar = torch.full((), self.concrete(number), dtype=_in_float64(value.dtype), device=self.device)
            return scalar.expand(self.concrete(value.shape))
        if value.op == "uniform" and operands[0].numel():
            operands[0] = self._seed_in_place_of(operands[0], value)
        elif value.op == "scatter" and not value.attrs["accumulate"]:
            operands[1] = _last_of_equal_indices(*operands)
        result = super().compute(value, operands)
        return result[None] if "parts" in value.attrs else result

    def _number(self, value: Value) -> Any:
        """The constant that fills a value. Casts do round those, as `simplify` folds them with their rounding."""
        if value.op == "constant":
            self._numbers[value] = value.attrs["value"]
        elif value.args and (number := self._numbers.get(value.args[0])) is not None:
            if ops.kind_of(value) is ops.Kind.VIEW:
                self._numbers[value] = number
            elif value.op == "cast" and not isinstance(number, Polynomial):
                self._numbers[value] = tensors.rounded(tensors.rounded(number, value.args[0].dtype), value.dtype)
        return self._numbers.get(value)

    def _next_seed(self, value: Value) -> int:
        place = value.origin, value.attrs.get("target")
        self._draws[place] += 1
        return hash((place, self._draws[place])) % 2**63

    def _seed_in_place_of(self, seeds: Tensor, value: Value) -> Tensor:
        """A rewrite may change seeds, as long as it keeps which of them are equal."""
        seed = int(seeds[(0,) * seeds.dim()])
        if seed not in self._seeds:
            self._seeds[seed] = self._next_seed(value)
        return seeds ^ (seed ^ self._seeds[seed])

    def _call(self, value: Value, operands: list[Tensor]) -> list[Any]:
        target = str(value.attrs["target"])
        torchs, pure = target.startswith("aten."), not value.attrs["ordered"] and "c10d" not in target
        if not value.types or not (torchs or pure):
            return [kind and self._stand_in(kind.shape, kind.dtype, operands) for kind in value.types]
        function = CALL_REFERENCES.get(target) or operator.attrgetter(target)(torch.ops)
        with _seeded(self._next_seed(value), self.device):
            # Another library's kernel might not even look at the dtype, and a view as another dtype reads bits.
            if (torchs or target in CALL_REFERENCES) and target != "aten.view.dtype":
                try:
                    return self._invoke(function, value, [x.to(_in_float64(x.dtype)) for x in operands], _in_float64)
                except RuntimeError:
                    pass  # It takes no float64. Any other failure comes again below.
            self.narrow.update(x.dtype for x in (*value.args, *value.types) if x and x.dtype in FLOATS)
            return self._invoke(function, value, [x.to(arg.dtype) for x, arg in zip(operands, value.args)], lambda x: x)

    def _invoke(
        self, function: Callable[..., Any], value: Value, operands: list[Tensor], dtype_for: Callable[..., torch.dtype]
    ) -> list[Any]:
        def argument(template: Any) -> Any:
            if isinstance(template, ops.Operand):
                x, strides = operands[template.position], value.attrs["operand_strides"][template.position]
                return x.contiguous() if strides is None else conform(x, self.concrete(strides))
            if isinstance(template, tuple):
                return list(map(argument, template))
            if isinstance(template, torch.dtype):
                return dtype_for(template)
            return self.device if isinstance(template, ops.PlanDevice) else self.concrete(template)

        keywords = {key: argument(x) for key, x in value.attrs["keywords"]}
        return tree_leaves(function(*argument(value.attrs["arguments"]), **keywords))

    def _stand_in(self, shape: Any, dtype: torch.dtype, operands: Sequence[Tensor]) -> Tensor:
        """The operands' elements, repeated or folded to fit: roughly as if all ranks held this one's data."""
        shape = self.concrete(shape)
        total = torch.zeros(count := math.prod(shape), dtype=held_as(dtype, self.floats), device=self.device)
        for x in operands:
            if count and x.numel() and x.dtype == total.dtype:
                folds = -(-x.numel() // count)
                repeated = x.to(self.device).flatten().repeat(-(-folds * count // x.numel()))[: folds * count]
                total = total + repeated.view(folds, count).sum(0, dtype=x.dtype) if folds > 1 else total + repeated
        return total.view(shape)


def _in_float64(dtype: torch.dtype) -> torch.dtype:
    return held_as(dtype, torch.float64)


def _last_of_equal_indices(table: Tensor, updates: Tensor, *indices: Tensor) -> Tensor:
    """Each update becomes the last of those for its place, so that their order no longer matters."""
    places = torch.zeros_like(indices[0])
    for size, index in zip(table.shape, indices):
        places = places * size + index
    distinct, which = places.flatten().unique(return_inverse=True)
    last = torch.zeros_like(distinct).scatter_reduce(0, which, torch.arange(len(which), device=which.device), "amax")
    return updates.flatten()[last[which]].view(updates.shape)


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    generators = [
        torch.default_generator,
        *([torch.cuda.default_generators[device.index]] if device.type == "cuda" else []),
    ]
    states = [generator.get_state() for generator in generators]
    try:
        for generator in generators:
            generator.manual_seed(seed)
        yield
    finally:
        for generator, state in zip(generators, states):
            generator.set_state(state)
