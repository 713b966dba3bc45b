import pytest
import torch

from distfuse.compile.library.grouped import adapted_grouped_matmul, grouped_matmul, grouped_outer
from distfuse.kernels import grouped
from distfuse.kernels.binary import disassemble
from distfuse.kernels.launch import compile_for

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")


def check(sizes, inner, columns, dtype, kernels=True, spare=0):
    """Small integers, whose sums every dtype holds exactly."""
    torch.manual_seed(0)
    rows, sizes = sum(sizes), torch.tensor(sizes, device=DEVICE)
    shapes = (rows + spare, inner), (rows + spare, columns), (len(sizes), inner, columns)
    x, y, matrices = (torch.randint(-1, 2, shape, device=DEVICE).to(dtype) for shape in shapes)
    ends, members = sizes.cumsum(0).int(), torch.eye(len(sizes), device=DEVICE).repeat_interleave(sizes, 0)
    product = torch.einsum("te,tk,ekn->tn", members, x[:rows].float(), matrices.float())
    for stored, transposed in ((matrices, False), (matrices.mT.contiguous(), True)):
        assert torch.equal(grouped_matmul(x, stored, ends, transposed=transposed, kernels=kernels)[0][:rows], product)
    thin, factors = x[:, :3].contiguous(), matrices[:, :3].flip(0)
    product += torch.einsum("te,tk,ekn->tn", members, thin[:rows].float(), factors.float())
    for first, second in ((False, True), (True, False)):
        operands = (
            x,
            matrices.mT.contiguous() if first else matrices,
            thin,
            factors.mT.contiguous() if second else factors,
        )
        (found,) = adapted_grouped_matmul(*operands, ends, transposed=first, factors_transposed=second, kernels=kernels)
        assert torch.equal(found[:rows], product)
    outer = torch.einsum("te,tk,tn->ekn", members, x[:rows].float(), y[:rows].float())
    torch.full_like(outer, torch.nan, dtype=dtype)  # What an empty group would show, were its memory not written.
    assert torch.equal(grouped_outer(x, y, ends, kernels=kernels)[0], outer)


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize(
    ("sizes", "inner", "columns", "dtype"),
    [
        ([0, 17, 0, 1, 3, 0], 70, 5, torch.float32),
        ([1, 1, 1, 1], 3, 130, torch.float16),
        ([130, 0, 2], 16, 24, torch.bfloat16),
    ],
)
def test_each_row_meets_its_own_groups_matrix(sizes, inner, columns, dtype, kernels):
    check(sizes, inner, columns, dtype, kernels, spare=2)


@needs_gpu
@pytest.mark.parametrize(("inner", "columns"), [(256, 384), (512, 32), (16, 512)])
def test_both_gpu_backends_take_empty_groups_and_odd_sizes(inner, columns):
    check([0, 5, 0, 0, 131, 1, 7, 0] * 5, inner, columns, torch.bfloat16)


@needs_gpu
@pytest.mark.parametrize(("inner", "columns"), [(256, 512), (264, 360)])
def test_large_tiles_take_empty_groups_and_odd_sizes(inner, columns):
    check([0, 300, 128, 0, 129, 1], inner, columns, torch.bfloat16, spare=3)


@pytest.mark.parametrize(("inner", "columns"), [(5120, 32), (16, 5120)])
def test_an_adapters_kernels_compile_to_wide_loads_without_spills(monkeypatch, inner, columns):
    binaries = []

    def launch(function, _programs, *args, warps, stages, **constants):
        binaries.append(compile_for(function, args, constants, arch=90, warps=warps, stages=stages))

    monkeypatch.setattr(grouped, "launch", launch)
    x, y, matrices = (
        torch.empty(n, dtype=torch.bfloat16) for n in ((768, inner), (768, columns), (160, columns, inner))
    )
    grouped.multiply(x, matrices, ends := torch.empty(160, dtype=torch.int32), transposed=True)
    grouped.outer(x, y, ends)
    assert len(binaries) == 2
    for binary in binaries:
        assert binary.spills == 0 and binary.shared <= 99 * 1024 and "LDG.E.U16" not in disassemble(binary)
