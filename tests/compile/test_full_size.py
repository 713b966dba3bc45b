"""A Llama 3.1 8B block with adapters, planned and compiled for an H100 on any machine."""

import re

import pytest
import torch

import distfuse
from distfuse.capture.calling import CompiledGraph
from distfuse.compile.runtime.building import start_building, wait_for
from distfuse.compile.target import Target
from distfuse.kernels.binary import disassemble
from tests.support import llama, waits_before_it_touches_memory

SIZES = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
MEGABYTE = 2**20


class Planned(BaseException):
    """Stops before the block runs: its memory is allocated, but never touched."""


def stop(*_args):
    raise Planned


@pytest.fixture(scope="module", params=["static", "symbolic"])
def plans(request):
    model = llama(torch.bfloat16, layers=1, device="meta", sizes=SIZES, r=16)
    block = distfuse.jit(model.base_model.model.model.layers[0].to_empty(device="cpu"), strict=True)
    hidden = torch.empty(2, 2048, 4096, dtype=torch.bfloat16, requires_grad=True)
    cos, sin = (torch.empty(1, 2048, 128, dtype=torch.bfloat16) for _ in range(2))
    if request.param == "symbolic":
        for tensor, dim in ((hidden, 0), (hidden, 1), (cos, 1), (sin, 1)):
            torch._dynamo.maybe_mark_dynamic(tensor, dim)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Planned), torch.autocast("cpu", torch.bfloat16):
        patch.setenv("DISTFUSE_EXECUTOR", "reference")
        patch.setattr(CompiledGraph, "__call__", stop)
        block(hidden, position_embeddings=(cos, sin))
    assert not distfuse.explain(block).fallbacks
    (compilation,) = block._distfuse_log.compilations
    return compilation.graphs[0].program.forward, compilation.graphs[0].program.backward


@pytest.mark.long(but=["static-0"])
@pytest.mark.parametrize("third", range(3))
def test_every_kernel_compiles_for_sm_90_without_spills_and_with_wide_loads(plans, third):
    kernels = [(launch, kernel) for plan in plans for launch, kernel in plan.kernels.items()]
    assert len(kernels) > 20
    kernels = kernels[third::3]
    binaries = wait_for(start_building([kernel for _, kernel in kernels], Target("triton", arch=90)))
    assert len(binaries) == len(kernels) and [binary.name for binary in binaries if binary.spills] == []
    for (launch, _), binary in zip(kernels, binaries):
        code = disassemble(binary)
        assert binary.starts_early and waits_before_it_touches_memory(code), binary.name
        if any(value.nbytes >= 32 * MEGABYTE for fusion in launch for value in fusion.reads):
            assert re.search(r"LDG(STS)?\.E[\w.]*\.128", code), binary.name


def test_only_the_four_frozen_products_and_attention_are_library_calls(plans):
    for plan, attention in zip(plans, ("attention", "attention_backward")):
        calls = [step.op for step in plan.schedule.steps if not isinstance(step, tuple) and step.op != "pack"]
        assert sorted(calls) == [attention, *["matmul"] * 4]


def test_norms_and_the_activation_are_recomputed_rather_than_saved(plans):
    # The result, q, k and v, attention's output, the residual stream, and gate and up.
    large = sorted(value.nbytes // MEGABYTE for value in plans[0].schedule.graph.outputs if value.nbytes > MEGABYTE)
    assert large == [8, 8, 32, 32, 32, 32, 224]


def test_the_widest_activations_are_read_by_one_kernel_each_way(plans):
    for plan in plans:
        reading = [launch for launch in plan.kernels if any(x.nbytes > 100 * MEGABYTE for f in launch for x in f.reads)]
        assert len(reading) == 1


def test_a_buffer_is_freed_right_after_its_last_use(plans):
    lines = plans[1].launcher.splitlines()
    buffers = set(re.findall(r"\bv\d+\b", plans[1].launcher))
    returned = set(re.findall(r"\bv\d+\b", "".join(line for line in lines if line.strip().startswith("r"))))
    for buffer in buffers - returned:
        *_, last_use, freed = (n for n, line in enumerate(lines) if re.search(rf"\b{buffer}\b", line))
        assert all(
            line.strip().startswith("del") or "conform(results" in line for line in lines[last_use + 1 : freed + 1]
        )
