"""What holds from run to run, and from thread to thread."""

import concurrent.futures
import threading

import pytest
import torch

import distfuse
from tests.support import data, indices, leaf


@pytest.fixture
def deterministic():
    yield torch.use_deterministic_algorithms
    torch.use_deterministic_algorithms(False)


def adapted_lookup(table, ids, down, up):
    x = table[ids]
    return (x + x.tanh() @ down.T @ up.T).square() @ up


def test_deterministic_mode_gets_a_plan_without_atomics_and_the_same_bits(kernels, deterministic):
    compiled = distfuse.jit(adapted_lookup, strict=True)
    table, down, up = (leaf(*shape, dtype=torch.bfloat16, scale=0.2) for shape in ((7, 144), (8, 144), (144, 8)))
    ids = indices(7, 300)

    def gradients():
        return torch.autograd.grad(compiled(table, ids, down, up).sum(), (table, down, up))

    usual = gradients()
    deterministic(True)
    first, second = gradients(), gradients()
    graphs = distfuse.explain(compiled).graphs
    assert [any("atomic" in fusion.source for fusion in graph.fusions) for graph in graphs] == [True, False]
    assert all(map(torch.equal, first, second))
    torch.testing.assert_close(first, usual, rtol=3e-2, atol=3e-2 * float(usual[0].abs().max()))


def test_two_threads_compile_and_run_one_function_at_once(executor):
    def function(x, weight):
        return (x @ weight).softmax(-1).square().sum(0)

    compiled, weight, start = distfuse.jit(function, strict=True), data(8, 9), threading.Barrier(2)

    def work(lengths):
        start.wait()
        for x in (leaf(n, 8) for n in lengths):
            got, want = ((y := f(x, weight), *torch.autograd.grad(y[0], x)) for f in (compiled, function))
            torch.testing.assert_close(got, want)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(work, [range(3, 23), range(40, 20, -1)]))
    assert not distfuse.explain(compiled).fallbacks
