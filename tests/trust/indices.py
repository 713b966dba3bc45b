"""Random chains of views, built in the IR and run at sizes that vary: `python -m tests.trust.indices -h`.

Nothing is traced, so this tries the algebra of indices and the scheduler many times faster than `programs` does.
"""

import argparse
import functools
import hashlib
import itertools
import sys

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from distfuse.compile import ops, tensors
from distfuse.compile.extents import evaluate, product, symbol
from distfuse.compile.ir import Graph, TensorType
from distfuse.compile.pipeline import compile_graph
from distfuse.compile.runtime.executable import Executable
from distfuse.compile.target import target_for
from tests.support import DEVICE
from tests.trust import hunting
from tests.trust.programs import BATCH, drawn


def _reshaped(shape):
    return lambda x, y, d, k: (ops.reshape(x, shape=shape(x.shape, d, k)), lambda a, b, sizes: a.reshape(sizes))


def _split(shape, d, k):
    """Only where k + 1 divides the size at every value of the symbols, or else the check of the sizes drops it."""
    return (*shape[:d], k + 1, shape[d] // (k + 1), *shape[d + 1 :])


def _at_own_values(x, d):
    index = tensors.apply("remainder", x, x.shape[d])
    return [index if n == d else tensors.positions(x.shape, n) for n in range(x.rank)]


def _along(d, *bounds):
    return (*[slice(None)] * d, slice(*bounds))


# From two values, a dimension of the first and k in 1 to 3: the new value, and torch's way to it, given its shape.
STEPS = {
    "transpose": lambda x, y, d, k: (tensors.transpose(x, d, k % x.rank), lambda a, b, _: a.transpose(d, k % a.dim())),
    "flip": lambda x, y, d, k: (
        ops.slice_(x, dim=d, start=x.shape[d] - 1, size=x.shape[d], step=-1),
        lambda a, b, _: a.flip(d),
    ),
    "step": lambda x, y, d, k: (
        ops.slice_(x, dim=d, start=1, size=(x.shape[d] + k - 2) // k, step=k),
        lambda a, b, _: a[_along(d, 1, None, k)],
    ),
    "tail": lambda x, y, d, k: (tensors.narrow(x, d, x.shape[d] - k, k), lambda a, b, _: a[_along(d, -k, None)]),
    "half": lambda x, y, d, k: (
        tensors.narrow(x, d, x.shape[d] // 2, x.shape[d] - x.shape[d] // 2),
        lambda a, b, _: a[_along(d, a.shape[d] // 2, None)],
    ),
    "pad": lambda x, y, d, k: (
        tensors.pad(x, d, k, k % 2, 7),
        lambda a, b, _: F.pad(a.movedim(d, -1), (k, k % 2), value=7).movedim(-1, d),
    ),
    "roll": lambda x, y, d, k: (
        ops.cat(tensors.narrow(x, d, k, x.shape[d] - k), tensors.narrow(x, d, 0, k), dim=d),
        lambda a, b, _: a.roll(-k, d),
    ),
    "repeat": lambda x, y, d, k: (
        ops.broadcast(x, shape=(*x.shape[:d], k + 1, *x.shape[d:]), dims=[n for n in range(x.rank + 1) if n != d]),
        lambda a, b, sizes: a.unsqueeze(d).expand(sizes),
    ),
    "flatten": _reshaped(lambda shape, d, k: (product(shape),)),
    "merge": _reshaped(lambda shape, d, k: (*shape[:d], product(shape[d : d + 2]), *shape[d + 2 :])),
    "reverse": _reshaped(lambda shape, d, k: shape[::-1]),
    "split": _reshaped(_split),
    "cat": lambda x, y, d, k: (ops.cat(x, y, dim=d), lambda a, b, _: torch.cat([a, b], d)),
    "add": lambda x, y, d, k: (
        tensors.add(x, tensors.mul(tensors.view(y, x.shape), k)),
        lambda a, b, _: a + b.reshape(a.shape) * k,
    ),
    "positions": lambda x, y, d, k: (
        tensors.add(x, tensors.positions(x.shape, d)),
        lambda a, b, _: (a.movedim(d, -1) + torch.arange(a.shape[d], device=a.device)).movedim(-1, d),
    ),
    "sum": lambda x, y, d, k: (tensors.reduce(x, "sum", [d], k > 1), lambda a, b, _: a.sum(d, keepdim=k > 1)),
    "centre": lambda x, y, d, k: (
        tensors.sub(x, tensors.reduce(x, "max", [d], True)),
        lambda a, b, _: a - a.amax(d, keepdim=True),
    ),
    "gather": lambda x, y, d, k: (ops.gather(x, *_at_own_values(x, d)), lambda a, b, _: a.gather(d, a % a.shape[d])),
    "scatter": lambda x, y, d, k: (
        ops.scatter(x, tensors.view(y, x.shape), *_at_own_values(x, d), accumulate=True),
        lambda a, b, _: a.scatter_add(d, a % a.shape[d], b.reshape(a.shape)),
    ),
    "stored": lambda x, y, d, k: (
        ops.store(x, strides=tensors.dense_strides(x.shape, [*range(d, x.rank), *range(d)])),
        lambda a, b, _: a,
    ),
}
# From the input's shape, its strides.
LAYOUTS = {
    "dense": tensors.dense_strides,
    "transposed": lambda shape: tensors.dense_strides(shape[::-1])[::-1],
    "gaps": lambda shape: tensors.dense_strides([size + 1 for size in (*shape, 1)])[:-1],
    "expanded": lambda shape: (0, *tensors.dense_strides(shape[1:])),
    "windows": lambda shape: (1,) * len(shape),
}
SHAPES = ("n, m", "n, 6", "4, n, m", "n, 2 * m", "6, 4, 5", "n, 3, 8", "12, 10", "n + 1, n")
SIZES = ((5, 6), (8, 4), (7, 9), (4, 33), (19, 5), (6, 6))
CHAINS = st.tuples(
    st.sampled_from(SHAPES),
    st.sampled_from(list(LAYOUTS)),
    st.lists(st.sampled_from(SIZES), min_size=3, max_size=3, unique=True),
    st.lists(
        st.tuples(
            st.sampled_from(list(STEPS)),
            st.sampled_from([0, 0, 0, 0, 1, 2]),
            *[st.integers(0, 3)] * 2,
            st.integers(1, 3),
        ),
        min_size=5,
        max_size=10,
    ),
)


def built(shape, layout, sizes, steps):
    """The graph, and for each of the sizes its input and outputs. Steps that do not fit at all of them are left out."""
    bindings = [dict(zip("nm", pair)) for pair in sizes]
    extents = eval(shape, {name: symbol(name, size) for name, size in bindings[0].items()})
    values = [ops.input_(TensorType(extents, torch.int64), LAYOUTS[layout](extents))]
    torch.manual_seed(0)
    memory, concrete = torch.randint(1000, (4000,), device=DEVICE), [eval(shape, dict(bound)) for bound in bindings]
    known, used = [[memory.as_strided(sizes, LAYOUTS[layout](sizes)) for sizes in concrete]], set()
    for name, first, second, dim, k in steps:
        a, b = (len(values) - 1 - back % len(values) for back in (first, second))
        try:
            value, in_torch = STEPS[name](values[a], values[b], dim % values[a].rank, k)
            shapes = [tuple(evaluate(size, bound) for size in value.shape) for bound in bindings]
            results = list(map(in_torch, known[a], known[b], shapes))
        except (RuntimeError, IndexError, ZeroDivisionError):
            continue
        # Guards keep a size that varies above 1, and a piece's from falling below 0.
        sizes_of = [(x, 2) for x in value.shape] + [(x, 0) for arg in value.args for x in arg.shape]
        guarded = all(isinstance(x, int) or evaluate(x, bound) >= least for x, least in sizes_of for bound in bindings)
        if guarded and all(x.shape == s and 0 < x.numel() < 6000 for x, s in zip(results, shapes)) and value.rank < 5:
            values, known, used = [*values, value], [*known, results], used | {a}
    last = [n for n in range(len(values)) if n not in used]
    stores = [ops.store(values[n], strides=tensors.dense_strides(values[n].shape)) for n in last]
    return Graph.of(values[:1], stores, "nm"), list(zip(sizes, known[0], zip(*(known[n] for n in last))))


def check(graph, calls):
    device = calls[0][1].device
    executable = Executable(compile_graph(graph, target_for(device))[0].forward, device)
    for sizes, x, want in calls:
        torch.testing.assert_close(executable.run([x], sizes), list(want), msg=f"at {sizes}: {{}}".format)
    return "agreed"


def items_of(case):
    for chain in {repr(chain[:3]): chain for chain in drawn(CHAINS, *case)}.values():
        graph, calls = built(*chain)
        key = f"index-chains {hashlib.sha256(f'{graph} {chain[2]}'.encode()).hexdigest()[:16]}"
        yield key, f"built{chain}", functools.partial(check, graph, calls)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1000, help="distinct chains")
    hunting.add_options(parser)
    options = parser.parse_args()
    cases = ((BATCH, f"{options.seed} {n}") for n in itertools.count())
    return bool(hunting.hunt(cases, items_of, options, options.count)[hunting.FAILED])


if __name__ == "__main__":
    sys.exit(main())
