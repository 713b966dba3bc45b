"""Seeded slices of torch's op samples and of random programs. `docs/trust.md` has the commands for the whole."""

import random

import pytest

from tests.trust import architectures, indices, op_samples, programs, shardings

CASES = random.Random(0).sample([(name, dtype) for name in sorted(op_samples.OPS) for dtype in op_samples.DTYPES], 80)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", op_samples.DTYPES)
def test_torchs_op_samples_agree_with_eager(dtype, kernels):
    outcomes = []
    for name in (name for name, wanted in CASES if wanted == dtype):
        for _, sample in op_samples.samples_of(name, dtype, most=1, seed=0):
            print(name, sample.summary())
            outcomes.append(op_samples.check(op_samples.OPS[name], sample))
    assert "agreed, with kernels" in outcomes


@pytest.mark.parametrize(("family", "count"), [("general", 12), ("thin", 4), ("integers", 4), ("halves", 4)])
def test_random_programs_agree_with_eager_on_every_executor(family, count):
    items = list(programs.items_of((family, count, 0)))
    assert len(items) > count // 2
    for _, text, check in items:
        print(text)
        assert check() == "agreed"


def test_random_chains_of_views_agree_with_torch_at_sizes_that_vary(kernels):
    items = list(indices.items_of((100, 0)))
    assert len(items) > 20
    for _, text, check in items:
        print(text)
        assert check() == "agreed"


def test_a_family_that_no_other_test_names_trains_as_in_eager():
    assert architectures.check("causal", "granite", lora=True) == "agreed, whole"


@pytest.mark.mpi
def test_random_shardings_agree_with_whole_tensors_on_every_executor():
    items = list(shardings.items(24, 0))
    assert len(items) > 8
    for _, text, complaints in items:
        print(text)
        assert complaints() == []
