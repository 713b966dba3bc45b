"""Tensors with more than 2**31 elements, whose indices need 64 bits."""

import pytest
import torch

import distfuse
from distfuse.capture.calling import CompiledGraph
from distfuse.compile.pipeline import generate
from distfuse.compile.runtime.building import build
from tests.support import DEVICE

ROWS, COLUMNS = 65_543, 32_771
WIDE = "tl.program_id(0).to(tl.int64)"
FUNCTIONS = {
    "pointwise": lambda x, ids: (x * 2 + x[:1] - x[:, :1], x.flatten().flip(0)),
    "reductions": lambda x, ids: (x.amax(0), (x > 0).sum(1), x.amin(), x.flatten().argmax()),
    "transposed": lambda x, ids: (x.T.contiguous(), torch.cat([x.T, x.T[:1]]).amax(1)),
    "indexing": lambda x, ids: (x[ids] + 1, x.flatten()[ids * COLUMNS + 5], x.index_fill(0, ids, 9)),
}


def arguments(rows, columns):
    x = torch.randint(-50, 50, (rows, columns), dtype=torch.int8, device=DEVICE)
    x[-1, -2], x[-1, -3] = 60, -60  # The extremes lie past 2**31.
    return x, torch.tensor([rows - 1, 0, rows - 2], device=DEVICE)


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("varying", [False, True])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_kernels_reach_every_element(name, varying):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 32 * 2**30:
        pytest.skip("needs 32 GiB of free GPU memory")
    compiled = distfuse.jit(FUNCTIONS[name], strict=True)
    for rows in [2000, 3000] * varying + [ROWS]:
        given = arguments(rows, COLUMNS)
        assert all(map(torch.equal, compiled(*given), FUNCTIONS[name](*given)))


class Planned(BaseException):
    pass


@pytest.mark.skipif(DEVICE == "cuda", reason="the kernels run, above")
@pytest.mark.parametrize("varying", [False, True])
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.long(but=["*-True"])
def test_the_wide_plan_is_chosen_and_compiles_for_sm_90(name, varying, monkeypatch):
    def stop(*_args):
        raise Planned

    monkeypatch.setenv("DISTFUSE_EXECUTOR", "interpreter")
    monkeypatch.setattr(CompiledGraph, "__call__", stop)
    compiled, x = distfuse.jit(FUNCTIONS[name], strict=True), torch.empty(ROWS, COLUMNS, dtype=torch.int8)
    if varying:
        torch._dynamo.maybe_mark_dynamic(x, 0)
    with pytest.raises(Planned):  # Before the memory is touched.
        compiled(x, torch.zeros(3, dtype=torch.int64))
    plan = compiled._distfuse_log.compilations[0].graphs[0].program.forward
    if varying:
        exec(plan.launcher, scope := {"run_wide": lambda inputs, sizes: "wide"})
        assert scope["run"]([], [ROWS]) == "wide"
        plan = generate(plan.schedule, plan.target, wide=True)
    large = [
        k for launch, k in plan.kernels.items() if any(v.nbytes > 2**31 for f in launch for v in (*f.reads, *f.written))
    ]
    assert large and all(WIDE in kernel.source for kernel in large)
    assert not any(build(kernel, plan.target).spills for kernel in large)


def test_a_few_elements_that_lie_far_apart(kernels):
    """So that the interpreter, whose integers wrap as a GPU's do, can compute offsets past 2**31."""

    def function(x, ids, other):
        return x * 2, x.float().sum(0), x.T.contiguous(), x[ids] + 1, (other @ x).relu()

    memory = torch.empty(2**31 + 2**29, dtype=torch.bfloat16, device=DEVICE)
    compiled, ids = distfuse.jit(function, strict=True), torch.tensor([7, 0, 6], device=DEVICE)
    for columns, stride in (70, 2**28 + 2**26), (72, 80), (75, 2**28 + 2**26 + 8):
        x = memory.as_strided((8, columns), (stride, 1)).copy_(torch.randint(-2, 3, (8, columns)))
        other = torch.randint(-2, 3, (80, 8)).to(x)
        torch.testing.assert_close(compiled(x, ids, other), function(x.contiguous(), ids, other), rtol=0, atol=0)
    assert any("P.dot(" in fusion.source for fusion in distfuse.explain(compiled).fusions)
