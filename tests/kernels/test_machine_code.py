"""What the hand-written kernels compile to for an H100, at a real model's sizes."""

import re

import pytest
import torch

from distfuse.kernels import convolution, cross_entropy, delta_rule, mask_tiles, sparse_attention
from distfuse.kernels.binary import disassemble
from distfuse.kernels.launch import compile_for
from distfuse.kernels.masks import Mask
from tests.support import waits_before_it_touches_memory


@pytest.fixture
def binaries(monkeypatch):
    """Collects each launch's binary instead of running it. All must be safe to start early."""
    compiled = []

    def launch(function, programs, *args, warps, stages, **constants):
        compiled.append(compile_for(function, args, constants, arch=90, warps=warps, stages=stages))
        assert waits_before_it_touches_memory(disassemble(compiled[-1]))

    for module in (convolution, cross_entropy, delta_rule, mask_tiles, sparse_attention):
        monkeypatch.setattr(module, "launch", launch)
    return compiled


@pytest.mark.parametrize(("classes", "softcap"), [(128256, 0.0), (50257, 30.0)])
def test_the_loss_moves_logits_128_bits_at_a_time_without_spills(binaries, classes, softcap):
    logits, losses = torch.empty(1, classes, dtype=torch.bfloat16), torch.empty(1)
    options = cross_entropy.LossOptions(-100, 0.0, 1.0, softcap)
    cross_entropy.cross_entropy(logits, losses.long(), None, None, losses, options, 1.0)
    (binary,) = binaries
    code = disassemble(binary)
    assert binary.spills == 0 and "LDGSTS.E.BYPASS.128" in code and "STG.E.EF.128" in code
    assert len(re.findall(r"(LDG|STG)\S*\.U16", code)) == 2  # The label's logit, and its gradient.
    # Every GPU that copies asynchronously has this much. Two programs at once would push their rows out of L2.
    assert binary.shared <= 99 * 1024 and binary.registers * 32 * binary.warps > 2**15


@pytest.mark.parametrize(("classes", "blocks_under_way"), [(16384, 0), (32000, 2), (49152, 3), (262144, 3)])
def test_a_row_of_few_blocks_is_asked_for_at_once(classes, blocks_under_way):
    settings = cross_entropy.launch_settings(torch.empty(0, classes, dtype=torch.bfloat16), True, False)
    assert settings["STAGES"] - 1 == blocks_under_way


def test_rows_in_any_alignment_are_read_128_bits_at_a_time(binaries):
    cross_entropy.softmax_statistics(torch.empty(2, 3, 50257, dtype=torch.bfloat16)[:, 1:], None, 1.0, 0.0, False)
    (binary,) = binaries
    code = disassemble(binary)
    assert binary.spills == 0 and "LDGSTS.E.BYPASS.128" in code
    assert len(re.findall(r"LDG\.", code)) == 1  # What lies before and after the aligned part.


@pytest.mark.parametrize("transposed", [False, True])
def test_the_tiles_of_a_packed_row_are_listed_without_spills(binaries, transposed):
    spans = torch.zeros(1, 1, mask_tiles.SPAN_ROWS, 32, dtype=torch.int32)
    mask_tiles.summarise(spans, 64, 64, causal=False, transposed=transposed)
    assert binaries[0].spills == 0


@pytest.mark.parametrize(("size", "mask_dtype"), [(64, torch.bool), (64, torch.bfloat16), (128, torch.bool)])
@pytest.mark.long(but=["64-mask_dtype0"])
def test_attention_pipelines_wide_loads_into_wgmma_without_spills(binaries, size, mask_dtype):
    q = torch.empty(1, 4, 8, size, dtype=torch.bfloat16)
    k, mask = q[:, :1], Mask(torch.zeros(1, 1, 8, 8, dtype=mask_dtype), 8, 8, False)
    sparse_attention.backward(q, q, k, k, *sparse_attention.forward(q, k, k, mask, 1.0), mask, 1.0)
    assert {binary.name for binary in binaries} == {"list_tiles", "attend", "query_gradient", "key_gradients"}
    for binary in binaries:
        assert binary.spills == 0 and binary.shared <= 227 * 1024, binary.name
        if binary.name != "list_tiles":
            code = disassemble(binary)
            assert "LDGSTS.E.BYPASS.128" in code and ".U16" not in "".join(re.findall(r"LDG\S*|STG\S*", code))
            # When ptxas serialises them, each matrix instruction has a wait of its own.
            assert code.count("HGMMA") > code.count("WARPGROUP.DEPBAR"), binary.name


@pytest.mark.long
def test_the_recurrences_load_widely_and_use_no_wgmma(binaries):
    q, beta = torch.empty(1, 8, 2, 128, dtype=torch.bfloat16), torch.empty(1, 8, 2)
    delta_rule.forward(q, q, q, beta, beta, None, None)
    delta_rule.backward(q, None, q, q, q, beta, beta, None)
    convolution.convolve(q.flatten(2), q[0, :4].flatten(1), None, False)
    assert len(binaries) == 7
    for binary in binaries:
        code = disassemble(binary)
        assert binary.spills <= 256 * (binary.name == "chunk_gradients") and binary.shared <= 99 * 1024, binary.name
        assert "HGMMA" not in code and ".U16" not in "".join(re.findall(r"LDG\S*|STG\S*", code)), binary.name
