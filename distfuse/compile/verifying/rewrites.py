"""A graph before its rewrites against the same graph after them, both in float64.

Gradients are linear in the tangents, so two backward graphs that agree on random tangents agree on the real ones.
Both directions are therefore checked when forward is called, and nothing is held until backward.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from distfuse.compile import ops
from distfuse.compile.ir import Graph, Origin, Value, ancestors
from distfuse.compile.verifying.comparing import SLACK, TOLERANCE, fault, if_memory_allows, warn_unchecked
from distfuse.compile.verifying.evaluating import Evaluation


@dataclass(frozen=True, eq=False)
class Version:
    """A graph as the rewrite of this name left it. Its inputs are the call's, then `constants`, then tangents."""

    rewrite: str
    graph: Graph
    constants: Sequence[Tensor] = ()


def verify_rewrites(
    history: Sequence[Version], results: int, inputs: Sequence[Tensor], sizes: Sequence[int], device: torch.device
) -> None:
    """Raises for the first version that differs from the one before. Outputs after `results` are gradients."""
    call = _Call(inputs, dict(zip(history[0].graph.symbols, sizes)), device)
    place = next((x.origin for x in history[0].graph.values if x.origin and x.origin.file), "")
    with if_memory_allows(what := f"the rewrites of the graph at {place}"):
        try:
            before = call.outputs(history[0])
        except (IndexError, RuntimeError) as error:  # If the data is to blame, the real run is about to say so.
            if isinstance(error, torch.OutOfMemoryError):
                raise
            warn_unchecked(what, f"it fails in float64 even without them ({error})")
            return
        if call.difference(history[0], history[-1], before) is None:
            return
        del before
        for earlier, later in itertools.pairwise(history):
            if found := call.difference(earlier, later, call.outputs(earlier)):
                number, got, exact, wrong = found
                name = f"result {number}" if number < results else f"gradient {number - results}"
                cure, origins = "leaving that part of the model uncompiled", call.suspects(earlier, later, number)
                raise fault(f"the rewrite {later.rewrite}", f"the graph's {name}", got, exact, wrong, cure, origins)


class _Call:
    def __init__(self, inputs: Sequence[Tensor], sizes: Mapping[str, int], device: torch.device) -> None:
        self.inputs, self.sizes, self.device = inputs, sizes, device
        self.tolerance = TOLERANCE[torch.float32]

    def outputs(self, version: Version, dtype: torch.dtype = torch.float64, **observing: Any) -> list[Tensor | None]:
        evaluation, generator = Evaluation(self.sizes, self.device, dtype), torch.Generator(self.device).manual_seed(0)
        given = [*self.inputs, *version.constants]
        for tangent in version.graph.inputs[len(given) :]:
            kind = torch.complex64 if tangent.dtype.is_complex else torch.float32
            noise = torch.randn(evaluation.concrete(tangent.shape), generator=generator, dtype=kind, device=self.device)
            given.append(noise.cpu() if tangent.type.host else noise)
        outputs = evaluation.outputs(version.graph, given, **observing)
        self.tolerance = max([self.tolerance, *map(TOLERANCE.__getitem__, evaluation.narrow)])
        return [x if x is None else _real(x) for x in outputs]

    def difference(
        self, earlier: Version, later: Version, before: Sequence[Tensor | None]
    ) -> tuple[int, Tensor, Tensor, Tensor] | None:
        """The first output that differs: its number, its later and earlier values, and which elements are off."""
        rough: list[list[Any]] = []
        for number, (exact, got) in enumerate(zip(before, self.outputs(later), strict=True)):
            if exact is None or got is None or not self._off(got, exact).any():
                continue
            # Where terms cancel, as in the gradient of the keys' bias, all that is left of either is rounding.
            rough = rough or [self.outputs(version, torch.float32) for version in (earlier, later)]
            noise = (rough[0][number] - exact.double()).abs() + (rough[1][number] - got.double()).abs()
            if (wrong := self._off(got, exact, noise.nan_to_num(0, 0, 0))).any():
                return number, got, exact, wrong
        return None

    def _off(self, got: Tensor, exact: Tensor, noise: Tensor | None = None) -> Tensor:
        if not exact.is_floating_point():
            return got != exact if noise is None else (got != exact) & (noise == 0)
        size = exact.abs().nan_to_num_(0, 0, 0)
        allowed = size.add_(size.mean()).mul_(self.tolerance)
        allowed += 0 if noise is None else SLACK * (noise + noise.mean())
        # A rewrite may give a number for a NaN, as attention does for a row that sees no key.
        return ~((got == exact) | ((got - exact).abs_() <= allowed) | exact.isnan())

    def suspects(self, earlier: Version, later: Version, output: int) -> Iterator[Origin | None]:
        """The lines of the first values behind an output that only one of the graphs has.

        A rewrite adds and drops many values rightly. Those are told by something computed from them that both have.
        """
        graphs, prints = (later.graph, earlier.graph), [self._fingerprints(x) for x in (later, earlier)]
        for graph, own, other in zip(graphs, prints, prints[::-1]):
            numbers = torch.tensor(list(other.values()), dtype=torch.float64)
            sound = ancestors(x for x, number in own.items() if ((numbers - number).abs() <= 1e-6 * number).any())
            behind = ancestors([graph.outputs[output]])
            unshared = (value.origin for value in own if value in behind and value not in sound)
            yield from itertools.islice(dict.fromkeys(unshared), 2)
        yield earlier.graph.outputs[output].origin

    def _fingerprints(self, version: Version) -> dict[Value, float]:
        """A number for each computed float tensor, which is the same in any layout."""
        found = {}

        def observe(value: Value, x: Any) -> None:
            if isinstance(x, Tensor) and ops.kind_of(value) is not ops.Kind.VIEW and value.args:
                x = _real(x)
                if x.is_floating_point() and x.numel() and (x.dim() == 0 or x.amin() != x.amax()):
                    x = x.nan_to_num(0, 0, 0).clamp_(-1e4, 1e4)  # A mask's huge numbers would drown all others.
                    found[value] = float(x.abs().sum() + x.sum() / 3)

        self.outputs(version, observe=observe)
        return found


def _real(x: Tensor) -> Tensor:
    if x.is_floating_point() and x.itemsize == 1:
        return x.double()
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
