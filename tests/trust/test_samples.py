"""Seeded slices of torch's op samples and of random programs. `docs/trust.md` has the commands for the whole."""

import contextlib
import random
from dataclasses import replace

import pytest
import torch

from distfuse.compile.pointwise import POINTWISE
from tests.trust import architectures, indices, op_samples, programs, shardings

CASES = random.Random(0).sample([(name, dtype) for name in sorted(op_samples.OPS) for dtype in op_samples.DTYPES], 80)


def chosen_samples(name, dtype):
    """A random one. Many are empty and agree whatever is computed, so one of several elements follows those."""
    samples = [sample for _, sample in op_samples.samples_of(name, dtype, most=None, seed=0)]
    filled = [sample for sample in samples if torch.is_tensor(sample.input) and sample.input.numel() > 1]
    return samples[:1] + [sample for sample in filled[:1] if sample is not samples[0]]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", op_samples.DTYPES)
def test_torchs_op_samples_agree_with_eager(dtype, kernels):
    """A wrong result raises. A sample that is declined or excused must fail too: it checks nothing of ours."""
    outcomes = {}
    for name in (name for name, wanted in CASES if wanted == dtype):
        for sample in chosen_samples(name, dtype):
            print(name, sample.summary())
            outcomes[f"{name} {sample.summary()}"] = op_samples.check(op_samples.OPS[name], sample)
    unchecked = {name: outcome for name, outcome in outcomes.items() if not outcome.startswith("agreed")}
    # jiterator's ops exist on a GPU only.
    assert {name: outcome for name, outcome in unchecked.items() if "jiterator" not in name} == {}
    assert list(outcomes.values()).count("agreed, with kernels") > len(outcomes) / 3


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("broken", ["cos", "sin"], ids=["forward", "backward"])
def test_an_op_sample_fails_if_a_kernel_is_a_tenth_off(broken, dtype, kernels, uncached, monkeypatch):
    monkeypatch.setitem(POINTWISE, broken, replace(POINTWISE[broken], triton=f"1.1 * {POINTWISE[broken].triton}"))
    with pytest.raises(AssertionError, match="is not"):
        op_samples.check(op_samples.OPS["cos"], chosen_samples("cos", dtype)[-1])


@pytest.mark.parametrize(
    ("drifting", "partly_unset", "excused"),
    [
        ([1.0, 2.1], [1.0, 9.0], True),
        ([1.0, 2.5], [1.0, 9.0], False),
        ([1.0, torch.nan], [1.0, 9.0], False),
        ([[1.0, 2.1]], [1.0, 9.0], False),
        ([1.0, 2.1], [1.1, 9.0], False),
    ],
)
def test_a_result_is_excused_only_as_far_as_eager_does_not_repeat_it(drifting, partly_unset, excused):
    def results(*rows):
        return list(map(torch.tensor, rows))

    def run_eager():
        return results([1.1, 2.0], [1.0, torch.nan if torch.are_deterministic_algorithms_enabled() else 5.0])

    want, wider = results([0.9, 2.0], [1.0, 5.0]), results([1.0, 2.0], [1.0, 0.0])
    with contextlib.nullcontext() if excused else pytest.raises(AssertionError, match="is not"):
        op_samples.assert_within_eagers_spread(results(drifting, partly_unset), want, wider, run_eager)


@pytest.mark.parametrize(("family", "count"), [("general", 12), ("thin", 4), ("integers", 4), ("halves", 4)])
def test_random_programs_agree_with_eager_on_every_executor(family, count):
    items = list(programs.items_of((family, count, 0)))
    assert len(items) > count // 2
    for _, text, check in items:
        print(text)
        assert check() == "agreed"


@pytest.mark.parametrize("step", [programs.INDEXING[0], programs.INDEXING[7]])
def test_a_step_that_indexes_an_empty_dimension_is_left_out_and_spares_the_gpu(step):
    steps = [(template, 0, 1, 0, 0, 2) for template in ("{a}[{k}:{k}]", step, "-{a}")]
    program = programs.Program(steps, [("n, m", "dense")] * 2, [(7, 3)], torch.float32, False, False)
    assert program.source().splitlines()[1:3] == ["    v0 = x1[2:2]", "    v1 = -v0"]


def test_a_program_in_which_eager_overflows_is_judged_by_float64(kernels):
    program = programs.Program([], [("n, m", "dense")], [(5, 6)], torch.float16, False, False)
    source = "def function(ids, down, up, x0):\n    return x0 * 16384 / 8192,"
    assert programs.check(program, source) == "agreed with float64 where eager overflows"


@pytest.mark.parametrize("wrong", [[1, 9, torch.inf], [2, 8, torch.inf], [torch.nan, 8, torch.inf], [1, 8, 60000]])
def test_an_overflow_in_eager_excuses_no_wrong_element(wrong):
    want, exact = [torch.tensor([1, torch.nan, torch.inf]).half()], [torch.tensor([1, 8, 1e6]).double()]
    programs.assert_right_where_finite([torch.tensor([1, 8, torch.nan]).half()], want, exact)
    with pytest.raises(AssertionError, match="observation 0"):
        programs.assert_right_where_finite([torch.tensor(wrong).half()], want, exact)


def test_random_chains_of_views_agree_with_torch_at_sizes_that_vary(kernels):
    items = list(indices.items_of((100, 0)))
    assert len(items) > 20
    for _, text, check in items:
        print(text)
        assert check() == "agreed"


@pytest.mark.long
def test_a_family_that_no_other_test_names_trains_as_in_eager():
    assert architectures.check("causal", "granite", lora=True) == "agreed, whole"


@pytest.mark.mpi
def test_random_shardings_agree_with_whole_tensors_on_every_executor():
    items = list(shardings.items(24, 0))
    assert len(items) > 8
    for _, text, complaints in items:
        print(text)
        assert complaints() == []
