"""Without a GPU, a model of a CUDA graph stands in."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from distfuse.capture import binding, calling, replay
from distfuse.compile.runtime import cuda_graph
from distfuse.compile.runtime.memory import whole_span
from tests.support import DEVICE


def memory_of(things):
    """Tensors that go on pointing where these do now."""
    return tree_map_only(torch.Tensor, lambda x: x.data, things)


class Tape(TorchDispatchMode):
    """As a CUDA graph does, it repeats each plan and op on the memory that it had, and none of the Python around."""

    open = None

    def __init__(self):
        super().__init__()
        self.entries = []

    def note(self, function, arguments, results):
        def repeat():
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                for old, new in zip(results, tree_leaves(function(*memory_of(arguments)))):
                    old.copy_(new)

        with _disable_current_modes():
            arguments, results = memory_of((arguments, [x for x in tree_leaves(results) if x is not None]))
        self.entries.append((repeat, results))

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        results = op(*args, **kwargs or {})
        if op.__name__.startswith(("new_empty", "empty_like")):  # A pool keeps them, for what runs between its graphs.
            self.entries.append((lambda: None, [results.data]))
        if not (op.is_view or "empty" in op.__name__ or "set_" in op.__name__ or op.namespace != "aten"):
            made = [] if op._schema.is_mutable else [x for x in tree_leaves(results) if torch.is_tensor(x)]
            self.note(lambda args, kwargs: op(*args, **kwargs), (args, kwargs or {}), made)
        return results


def launch_on_tape(self, inputs, sizes, launch=calling._Direction.launch):
    if Tape.open is None:
        return launch(self, inputs, sizes)
    with _disable_current_modes():
        given = list(inputs)
        results = launch(self, inputs, sizes)
    Tape.open.note(lambda given: self.executable.run(given, sizes), (given,), results)
    return results


class PoolOnACpu(cuda_graph.Pool):
    @contextlib.contextmanager
    def capturing(self):
        self.results = []
        try:
            with torch.random.fork_rng(), Tape() as Tape.open, super().capturing() as graphs:
                yield graphs
        finally:
            Tape.open = None
        for result in self.results:  # Nothing has run yet.
            whole_span(result).fill_(1)

    def on_its_stream(self):
        return contextlib.nullcontext()

    def _prepare(self):
        pass

    def _begin(self):
        Tape.open.entries = []

    def _end(self):
        entries = Tape.open.entries
        self.results += [result for _, results in entries for result in results]
        return lambda: [repeat() for repeat, _ in entries]


def allow_replays(patch, op_by_op=False):
    """Gives a list that gets each CUDA graph that replays. However often sizes change, they are soon captured again.

    A tape that is cut inside a plan, as at a collective, must note that plan `op_by_op`.
    """
    replayed, original = [], cuda_graph.CudaGraph.replay
    patch.setattr(cuda_graph.CudaGraph, "replay", lambda self: (replayed.append(id(self)), original(self)))
    patch.setattr(cuda_graph, "has_memory_to_spare", lambda _: True)
    patch.setattr(binding, "LONGEST_PATIENCE", 1)
    if DEVICE == "cpu":
        patch.setattr(cuda_graph, "REPLAYED_EXECUTORS", ("reference",))
        patch.setattr(cuda_graph, "is_on_default_stream", lambda _: True)
        patch.setattr(replay, "Pool", PoolOnACpu)
        if not op_by_op:
            patch.setattr(calling._Direction, "launch", launch_on_tape)
    return replayed
