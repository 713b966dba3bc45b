"""A GPU's trace, made up in kineto's format, becomes the right rows."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from distfuse.profiling.attribution import CollectiveLegend, PlanLegend, attribute
from distfuse.profiling.files import Subject
from distfuse.profiling.replays import LAUNCHER, steps_of_kernels
from tests.profiling.made_up import Trace

GEMM, MEMSET, SPLIT = "nvjet_tst_128x256_64x4_TNT", "Memset (Device)", "void cublasLt::splitKreduce_kernel<32, 16>"
ZERO = "void at::native::multi_tensor_apply_kernel<ZeroFunctor>"


def steps(*names):
    return [Subject(str(n), "fusion" if "fused" in name else "library", name) for n, name in enumerate(names)]


PLANS = {
    0: PlanLegend(
        Subject("launcher", "launcher", "launcher"),
        steps("fused_sum", "matmul", "fused_sum"),
        [(10, 1), (20, 200), (30, 3)],
    )
}


def device_times(profile):
    return {row.subject.key: row.device_us for row in profile.rows if row.device_us}


def test_a_kernel_goes_to_the_step_that_launched_it_however_late_it_runs():
    trace = Trace()
    trace.op("distfuse.run 0", 10, 40)
    for step, start in enumerate((12, 20, 40)):
        trace.op(f"distfuse.step 0 {step} name", start, 8)
    trace.op("aten::mm", 21, 6)
    trace.launch(11, (ZERO, 99, 1))
    trace.launch(13, ("fused_sum", 100, 5), api="cuLaunchKernel")
    trace.launch(22, (MEMSET, 105, 2), api="cudaMemsetAsync")
    trace.launch(23, (GEMM, 107, 50))
    trace.launch(41, ("fused_sum", 160, 7), api="cuLaunchKernel")
    trace.add("gpu_user_annotation", "Optimizer.step", 100, 67, 7)
    profile = attribute(trace.stopped(200), PLANS, [])
    assert device_times(profile) == {"launcher": 1, "0": 5, "1": 52, "2": 7, "idle": 135}
    assert [(row.host_us, row.bytes, row.flops) for row in profile.rows[:3]] == [(16, 0, 0), (8, 10, 1), (8, 20, 200)]
    assert profile.began_ns == 10**18 + 7 * 10**9


def test_an_op_inside_which_the_recording_stops_is_not_charged_for_that():
    trace = Trace()
    trace.op("Optimizer.step#AdamW.step", 10, 5000, category="user_annotation")
    trace.op("distfuse.stopping", 40, 0)
    trace.op("aten::empty", 200, 5)
    profile = attribute(trace.stopped(100), {}, [])
    assert [(row.subject.kind, row.host_us) for row in profile.rows] == [("outside", 30), ("idle", 70)]


def test_threads_are_told_apart_and_an_op_links_a_launch_whose_thread_has_another_number():
    trace = Trace()
    trace.op("aten::embedding", 10, 30)
    inner = trace.op("aten::index_select", 11, 20)
    trace.op("autograd::engine::evaluate_function: MulBackward0", 9, 40, thread=2)
    trace.op("aten::mul", 12, 20, thread=2)
    trace.launch(15, ("multiply", 50, 3), thread=2)
    trace.launch(16, ("select", 60, 4), thread=-12345, op=inner)
    found = device_times(attribute(trace.stopped(100), {}, []))
    assert found == {"outside aten::mul backward": 3, "outside aten::embedding ": 4, "idle": 93}


def test_a_kernel_of_unknown_origin_gets_a_row_and_one_from_before_the_start_does_not():
    trace = Trace()
    trace.launch(-5, ("warming_up", -3, 2))
    trace.launch(10, ("stray", 20, 3))
    trace.add("kernel", "orphan", 30, 4, 7, correlation=999)
    assert device_times(attribute(trace.stopped(50), {}, [])) == {"unattributed": 7, "idle": 43}


@pytest.mark.parametrize("complete", [True, False])
def test_a_replay_is_shared_among_its_steps_or_visibly_not_at_all(complete):
    trace = Trace()
    trace.op("distfuse.replay 0", 10, 20)
    trace.op("aten::copy_", 11, 4)
    trace.launch(12, ("Memcpy DtoD (Device -> Device)", 40, 2), api="cudaMemcpyAsync")
    kernels = [(ZERO, 49, 1), ("fused_sum", 50, 5), (GEMM, 55, 20), (SPLIT, 75, 3), ("fused_sum", 80, 7)]
    trace.launch(20, *kernels[: None if complete else -1], api="cudaGraphLaunch")
    profile = attribute(trace.stopped(100), PLANS, [])
    expected = {"launcher": 3, "0": 5, "1": 23, "2": 7, "idle": 62}
    assert device_times(profile) == (expected if complete else {"launcher": 2, "unattributed launcher": 29, "idle": 69})
    assert sum(row.bytes for row in profile.rows) == 60 * complete


@pytest.mark.parametrize(
    ("plan", "kernels", "expected"),
    [
        ("pack matmul matmul", [MEMSET, GEMM, GEMM, SPLIT], [1, 1, 2, 2]),
        ("fused_a matmul attention matmul", [ZERO, "fused_a", GEMM, "x", "y", GEMM], [LAUNCHER, 0, 1, 2, 2, 3]),
        ("matmul aten.sort aten.cumsum fused_a", [GEMM, "x", "y", "z", "fused_a"], [0, None, None, None, 3]),
        ("matmul matmul fused_a matmul", [GEMM, GEMM, GEMM, "fused_a", GEMM], [None, None, None, 2, 3]),
        ("fused_a fused_b", ["copy", "fused_a", "x", "fused_b"], [LAUNCHER, 0, None, 1]),
        ("fused_a fused_b", ["fused_b", "fused_a"], [None, None]),
    ],
)
def test_kernels_between_fusions_are_given_to_calls_only_where_that_is_certain(plan, kernels, expected):
    assert steps_of_kernels(kernels, steps(*plan.split())) == expected


@given(
    st.lists(st.sampled_from(["fused_a", "matmul", "pack", "attention"]), max_size=5),
    st.lists(st.sampled_from(["fused_a", GEMM, MEMSET, SPLIT, ZERO]), max_size=6),
)
def test_every_replayed_kernel_gets_an_answer_in_the_order_of_the_plan(plan, kernels):
    found = steps_of_kernels(kernels, steps(*plan))
    known = [step for step in found if step is not None]
    assert len(found) == len(kernels) and known == sorted(known) and all(step < len(plan) for step in known)


def test_a_collective_lasts_as_long_as_its_kernel_and_a_step_until_the_device_is_done():
    trace = Trace()
    trace.op("c10d::allreduce_", 10, 20)
    trace.op("distfuse.collective 0", 11, 0.1)
    trace.op("nccl:all_reduce", 12, 10, category="user_annotation")
    trace.launch(13, ("ncclDevKernel_AllReduce_Sum_bf16_RING_LL", 50, 300), api="cudaLaunchKernelExC")
    for at in (40, 400):
        trace.op("distfuse.optimizer_step", at, 0)
    profile = attribute(trace.stopped(500), {}, [CollectiveLegend(Subject("sum", "collective", "sum"), "all", 64)])
    assert profile.collectives == [(0, "all", 50, 300)] and profile.step_ends == [350, 500]
    assert (profile.rows[0].bytes, profile.rows[0].device_us) == (64, 300)
