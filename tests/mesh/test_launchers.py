import os
import sys
import types

import pytest
import torch
import torch.distributed as dist

import distfuse
from distfuse.mesh import world
from distfuse.mesh.axes import fit
from distfuse.mesh.launchers import (
    EXPORTED,
    RANK_PROCESS,
    find_launcher,
    first_host,
    launcher_identity,
    rendezvous,
    tasks_per_node,
)

TORCH = dict(RANK="0", WORLD_SIZE="2", MASTER_PORT="5")
SRUN = dict(SLURM_STEP_NUM_TASKS="2", SLURM_PROCID="0")
PTY = SRUN | dict(SLURM_PTY_PORT="7", SLURM_TASK_PID=str(2**30))
OPEN_MPI = dict(OMPI_COMM_WORLD_SIZE="2")


def child_of_a_rank(launched):
    return launched | TORCH | {EXPORTED: "5", RANK_PROCESS: f"0 {launcher_identity(launched)}"}


@pytest.mark.parametrize(
    ("env", "launcher"),
    [
        ({}, "python"),
        (dict(SLURM_PROCID="0", SLURM_NTASKS="8"), "python"),  # A batch script, not a step.
        (child_of_a_rank(OPEN_MPI), "python"),
        (child_of_a_rank(SRUN), "python"),
        (child_of_a_rank(SRUN) | OPEN_MPI, "mpirun"),
        (child_of_a_rank(SRUN) | dict(SLURM_STEP_ID="1"), "srun"),
        (SRUN | dict(PMI_SIZE="2"), "srun"),
        (SRUN | OPEN_MPI, "mpirun"),
        (SRUN | dict(PMI_SIZE="2", MPI_LOCALNRANKS="2"), "mpirun"),
        (PTY, "python"),  # Typed into the shell of `srun --pty bash`.
        (PTY | dict(PMI_SIZE="2"), "python"),
        (PTY | OPEN_MPI, "mpirun"),
        (PTY | dict(SLURM_TASK_PID=str(os.getpid())), "srun"),  # `srun --pty python`, or srun from that shell.
        (PTY | dict(SLURM_PROCID="1"), "srun"),
        (TORCH | OPEN_MPI, "mpirun"),
        (TORCH | SRUN, "torchrun"),
        (TORCH | OPEN_MPI | dict(TORCHELASTIC_RUN_ID="x"), "torchrun"),
    ],
)
def test_the_innermost_launcher_decides(env, launcher):
    assert find_launcher(env) == launcher


@pytest.mark.mpi
def test_a_rank_keeps_its_launcher_and_its_children_are_alone(monkeypatch):
    assert find_launcher(os.environ) == "mpirun"
    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: 0)
        assert find_launcher(os.environ) == "python"


@pytest.mark.mpi
def test_a_failed_call_of_mpi4py_raises():
    from mpi4py import MPI

    if not MPI.Is_finalized():  # As it is under MPICH.
        with pytest.raises(MPI.Exception):
            MPI.COMM_WORLD.send(None, dest=MPI.COMM_WORLD.size)


def no_library(_name):
    raise RuntimeError("cannot load MPI library")


@pytest.mark.parametrize("launched", [OPEN_MPI, dict(MPI_LOCALNRANKS="1", PMI_PORT="host:1")])
@pytest.mark.parametrize(
    ("contents", "cure"),
    [
        ({"__getattr__": no_library}, "set MPI4PY_LIBMPI"),
        ({"MPI": types.SimpleNamespace(Is_finalized=lambda: True)}, r"before MPI\.Finalize"),
    ],
)
def test_an_mpi_that_cannot_be_used_is_refused_with_the_cure(launched, contents, cure, monkeypatch):
    mpi4py = types.ModuleType("mpi4py")
    vars(mpi4py).update(contents, rc=types.SimpleNamespace(), __spec__=None)
    monkeypatch.setitem(sys.modules, "mpi4py", mpi4py)
    for name, value in launched.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(RuntimeError, match=cure):
        rendezvous(1)


@pytest.mark.parametrize(
    ("backends", "asked_for_cpu", "device"),
    [
        ("cuda:nccl", False, "cuda"),
        ("cpu:gloo,cuda:nccl", False, "cuda"),
        ("cpu:gloo,cuda:nccl", True, "cpu"),
        ("cpu:gloo,cuda:gloo", False, "cpu"),
    ],
)
def test_a_group_made_without_naming_a_backend_keeps_the_job_on_its_gpus(backends, asked_for_cpu, device, monkeypatch):
    monkeypatch.setattr(world, "_rendezvous_of_existing_group", lambda: rendezvous(1))
    monkeypatch.setattr(world, "ON_JOINING", [])
    monkeypatch.setenv("ACCELERATE_USE_CPU", str(asked_for_cpu))
    for owner, answers in [
        (dist, dict(is_initialized=True, get_backend="undefined", get_backend_config=backends)),
        (torch.cuda, dict(is_available=True, device_count=1, set_device=None)),
    ]:
        for name, answer in answers.items():
            monkeypatch.setattr(owner, name, lambda *_, answer=answer: answer)
    assert world._join(1).device.type == device


def test_slurms_lists_are_read():
    assert list(map(first_host, ["a,b", "gpu[03-05,09],big7", "r[1-2]n[08,11]"])) == ["a", "gpu03", "r1n08"]
    assert tasks_per_node("4(x2),3") == [4, 4, 3]


@pytest.mark.parametrize("timeout", [0, -1, "soon", float("nan")])
def test_a_timeout_must_be_positive(timeout):
    with pytest.raises(ValueError, match="positive number of seconds"):
        distfuse.init(timeout)


def test_tp_is_the_innermost_axis_and_minus_one_takes_the_rest():
    assert list(fit(dict(tp=2, dp=-1, fsdp=2), 16).items()) == [("dp", 4), ("fsdp", 2), ("tp", 2)]


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        (dict(tp=3), "needs 3 ranks, but the job has 4.*tp=4"),
        (dict(dp=-1, tp=8), "a multiple of 8 ranks.*dp=1, tp=4"),
        (dict(dp=-1, tp=-1), "Only one axis"),
        (dict(pp=4), "no axis 'pp'"),
        (dict(tp=0), "is no size"),
        (dict(tp=4.0), "is no size"),
    ],
)
def test_a_mesh_that_does_not_fit_is_refused(sizes, message):
    with pytest.raises(ValueError, match=message):
        fit(sizes, 4)
