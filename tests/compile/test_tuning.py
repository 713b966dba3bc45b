"""Tuning picks by the clock, remembers its pick, and every setting that it may pick is right."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

import distfuse
from distfuse.capture import calling
from distfuse.compile import cache
from distfuse.compile.errors import Unsupported
from distfuse.compile.pipeline import generate
from distfuse.compile.runtime import executable as executables
from distfuse.compile.runtime import tuning
from tests.support import DEVICE, assert_as_eager, leaf


def gated(x, down, up, next_down):
    return F.silu(x + F.linear(F.linear(x, down), up)) @ next_down.t()


CALLS = []


@torch.library.custom_op("tuning_tests::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    """Stands for a collective: no other rank would join a second call."""
    CALLS.append(None)
    return x.clone()


counted.register_fake(torch.empty_like)


def arguments():
    shapes = (8, 300), (300, 8), (8, 300)
    return leaf(700, 300, dtype=torch.bfloat16), *(leaf(*shape, dtype=torch.bfloat16, scale=0.05) for shape in shapes)


@pytest.fixture(autouse=True)
def fresh(kernels, monkeypatch, tmp_path):
    monkeypatch.setattr(tuning, "FEWEST_BYTES", 2**18)
    monkeypatch.setenv("DISTFUSE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("DISTFUSE_TUNING_SECONDS", "600")
    cache._memory.clear()


def clock_that_favours(winner, monkeypatch, runs=False):
    """The candidate of this number seems fastest. Gives the plans that were timed, and those that were chosen."""
    timed, chosen = [], []

    def tuned(executable, inputs, sizes):
        start = len(timed)

        def timer(candidate, launches, *given):
            timed.append(candidate.plan)
            for launch in tuning._alone(candidate, launches, *given) if runs else ():
                launch()
            return [1 if len(timed) - start - 1 == winner else 2] * len(launches)

        chosen.append(tuning.tuned(executable, inputs, sizes, timer))
        return chosen[-1]

    monkeypatch.setattr(calling, "tuned", tuned)
    return timed, chosen


def sources(plan):
    return [kernel.source for kernel in plan.kernels.values()]


@pytest.mark.parametrize("winner", [1, 2])
@pytest.mark.long(but=["2"])
def test_the_fastest_setting_is_used_remembered_and_right(winner, monkeypatch):
    timed, chosen = clock_that_favours(winner, monkeypatch, runs=True)
    assert_as_eager(gated, arguments)
    assert sources(chosen[0].plan) == sources(timed[winner]) != sources(timed[0])
    cache._memory.clear()
    timed.clear()
    distfuse.jit(gated)(*arguments())
    assert not timed and sources(chosen[-1].plan) == sources(chosen[0].plan)


def test_candidates_that_compile_early_are_the_ones_that_are_timed(monkeypatch):
    timed, chosen = clock_that_favours(0, monkeypatch)
    distfuse.jit(gated)(*arguments())
    expected, late = list(map(sources, timed)), []
    plan = generate(chosen[0].plan.schedule, dataclasses.replace(chosen[0].plan.target, executor="triton"))
    monkeypatch.setattr(executables, "start_building", lambda kernels, _target: late.append(kernels) or [])
    executable = executables.Executable(plan, torch.device(DEVICE))
    tuning.start_tuning(executable)
    assert len(late) == len(expected) > 1
    late.clear()
    timed.clear()
    monkeypatch.setenv("DISTFUSE_TUNING_SECONDS", "601")  # Another key in the cache.
    assert calling.tuned(executable, [], []) is executable
    assert list(map(sources, timed)) == expected and not late


def test_tuning_draws_nothing_and_repeats_no_effect(monkeypatch):
    def seeded_run():
        def noisy(x, *weights):
            return gated(counted(F.dropout(x, 0.5)), *weights)

        given = [x.detach() for x in arguments_once]
        torch.manual_seed(5)
        return distfuse.jit(noisy, strict=True)(*given), torch.rand(3, device=DEVICE)

    arguments_once = arguments()
    timed, _ = clock_that_favours(0, monkeypatch, runs=True)
    CALLS.clear()
    with_tuning = seeded_run()
    assert len(timed) > 1 and len(CALLS) == 1
    monkeypatch.setenv("DISTFUSE_TUNING_SECONDS", "0")
    assert all(map(torch.equal, with_tuning, seeded_run()))


def test_a_kernel_that_indexes_by_data_is_not_run_on_made_up_indices(monkeypatch):
    def function(x, down, up, next_down, places):
        return F.silu(x[places.sort().values - 1] + F.linear(F.linear(x, down), up)) @ next_down.t()

    timed, chosen = clock_that_favours(1, monkeypatch, runs=True)
    distfuse.jit(function, strict=True)(*arguments(), torch.arange(1, 701, device=DEVICE))
    assert chosen and not timed


def test_nothing_is_timed_without_a_budget(monkeypatch):
    timed, chosen = clock_that_favours(1, monkeypatch)
    monkeypatch.setenv("DISTFUSE_TUNING_SECONDS", "0")
    distfuse.jit(gated)(*arguments())
    assert chosen and not timed


def test_a_choice_is_not_reused_for_other_sizes_or_a_longer_budget(monkeypatch):
    timed, _ = clock_that_favours(1, monkeypatch)

    def is_timed(rows):
        x, *weights = (tensor.detach() for tensor in arguments())
        x = x.repeat(8, 1)[:rows]
        torch._dynamo.mark_dynamic(x, 0)
        timed.clear()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("distfuse.compile.runtime.executable.interpret", lambda *_: None)
            distfuse.jit(gated, strict=True)(x, *weights)
        return bool(timed)

    assert [is_timed(700), is_timed(700), is_timed(5000)] == [True, False, True]
    monkeypatch.setenv("DISTFUSE_TUNING_SECONDS", "900")
    assert is_timed(700)


def test_a_setting_that_the_gpu_cannot_hold_is_passed_over(monkeypatch):
    timed, chosen = clock_that_favours(1, monkeypatch)
    variants, retiled, built = [], tuning._retiled, tuning.Executable.binaries

    def binaries(executable):
        if executable.plan in variants:
            raise Unsupported("too little shared memory")
        return built(executable)

    monkeypatch.setattr(tuning, "_retiled", lambda *args: variants.append(retiled(*args)) or variants[-1])
    monkeypatch.setattr(tuning.Executable, "binaries", binaries)
    distfuse.jit(gated, strict=True)(*arguments())
    assert variants and timed == [chosen[0].plan]


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_tuning_by_the_real_clock_changes_no_result():
    assert_as_eager(gated, arguments, arguments)
