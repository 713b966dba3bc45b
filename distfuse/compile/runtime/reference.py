"""The reference executor, which evaluates a launch's fusions where the others run a kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from distfuse.compile.evaluator import Evaluator, held_as
from distfuse.compile.ir import Value
from distfuse.compile.schedule.steps import Launch


def reference_results(
    launch: Launch, symbols: Sequence[str], device: torch.device, floats: torch.dtype | None = None
) -> Callable[[Sequence[int], Sequence[Any]], Iterator[tuple[Value, Tensor]]]:
    """From the sizes and what the fusions read, gives each value that they write. Partial results come combined."""
    reads = list({value: None for fusion in launch for value in fusion.reads})
    written = {value for fusion in launch for value in fusion.written}
    values = list({value: None for fusion in launch for value in fusion.values})
    # These feed only pieces of a concatenation that no index reaches.
    unreached, defined = set[Value](), set(reads)
    for value in values:
        unreached |= set(value.args) - defined
        defined.add(value)

    def results(sizes: Sequence[int], buffers: Sequence[Any]) -> Iterator[tuple[Value, Tensor]]:
        evaluator = Evaluator(dict(zip(symbols, sizes)), device, floats)
        known = {value: torch.as_tensor(x, dtype=held_as(value.dtype, floats)) for value, x in zip(reads, buffers)}
        known |= {
            x: torch.zeros((), dtype=x.dtype, device=device).expand(evaluator.concrete(x.shape)) for x in unreached
        }
        for value in evaluator.run(values, known):
            if value in written:
                result = known[value]
                known[value] = result.to(value.dtype).to(result.dtype)
                yield value, result

    return results


def reference_kernel(launch: Launch, symbols: Sequence[str], device: torch.device) -> Callable[..., None]:
    """Takes the sizes, then what the fusions read, then what they write."""
    written = [value for fusion in launch for value in fusion.written]
    results = reference_results(launch, symbols, device)

    def run(sizes: Sequence[int], *buffers: Any) -> None:
        destinations = dict(zip(reversed(written), reversed(buffers)))
        for value, result in results(sizes, buffers):
            how = value.attrs.get("how", "sum")
            if "parts" in value.attrs and how in ("sum", "prod"):
                destinations[value].fill_(int(how == "prod"))[0] = result
            else:
                destinations[value].copy_(result)

    return run
