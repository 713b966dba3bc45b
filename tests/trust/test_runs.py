"""What holds from run to run, and from thread to thread."""

import concurrent.futures
import copy
import threading

import pytest
import torch

import distfuse
from distfuse.capture import backend
from distfuse.capture.calling import CompiledGraph
from distfuse.capture.region import Region
from tests.support import DEVICE, VOCABULARY, data, indices, leaf, llama, tokens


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


def test_another_thread_keeps_its_own_outputs_while_a_block_compiles_or_runs(uncached, monkeypatch):
    compiled, other, batch = distfuse.jit(llama(layers=2), strict=True), llama(layers=3, lora=False), tokens()
    want, seen = other(**batch, output_hidden_states=True).hidden_states, []

    def interrupted(function):
        def call(*args, **kwargs):
            with concurrent.futures.ThreadPoolExecutor(1) as pool:
                assert not pool.submit(torch.compiler.is_compiling).result()
                seen.append(pool.submit(other, **batch, output_hidden_states=True).result().hidden_states)
            return function(*args, **kwargs)

        return call

    monkeypatch.setattr(backend, "compile_graph", interrupted(backend.compile_graph))
    monkeypatch.setattr(CompiledGraph, "run_forward", interrupted(CompiledGraph.run_forward))
    got = compiled(**batch, output_hidden_states=True).hidden_states
    torch.testing.assert_close(got, llama(layers=2)(**batch, output_hidden_states=True).hidden_states)
    assert len(seen) > 4
    torch.testing.assert_close(seen, [want] * len(seen))


def test_threads_that_collect_their_routers_logits_get_their_own():
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=VOCABULARY, num_hidden_layers=2, num_local_experts=4, **sizes)
    eager = transformers.MixtralForCausalLM(config).to(DEVICE)
    compiled, meeting = distfuse.jit(copy.deepcopy(eager), strict=True), threading.Barrier(2, timeout=120)

    def routed(model, seed):
        return model(**tokens(seed=seed), output_router_logits=True, use_cache=False).router_logits

    routed(compiled, 0)
    observed = Region.__call__
    with concurrent.futures.ThreadPoolExecutor(2) as pool, pytest.MonkeyPatch.context() as patch:
        # Both have set out their lists before either runs a block.
        patch.setattr(Region, "__call__", lambda *args, **kwargs: (meeting.wait(), observed(*args, **kwargs))[1])
        got = list(pool.map(routed, [compiled] * 2, [1, 2]))
    torch.testing.assert_close(got, [routed(eager, 1), routed(eager, 2)])
