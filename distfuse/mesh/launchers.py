"""Who started this process: its rank, and the key-value store where it meets the others."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import socket
import sys
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

import torch.distributed as dist

from distfuse.mesh.failures import listen
from distfuse.mesh.watchdog import name_ranks

Launcher = Literal["torchrun", "mpirun", "srun", "python"]
LOOPBACK = "127.0.0.1"
# Set beside the variables that init() exports, so that a child process does not take them for its own launcher's.
EXPORTED = "DISTFUSE_EXPORTED_PORT"
# A rank's process, and its launcher's variables. Another process that inherits those is no rank, and must not join.
RANK_PROCESS = "DISTFUSE_RANK_PROCESS"
_IDENTIFYING = (
    *("PMIX_NAMESPACE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "PMI_RANK", "PMI_SIZE", "PMI_FD", "PMI_PORT"),
    *("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_PROCID"),
)
_POINT_AT_LIBRARY = "set MPI4PY_LIBMPI to the libmpi.so that belongs to this mpirun"


@dataclass(frozen=True)
class Rendezvous:
    rank: int
    size: int
    local_rank: int
    local_size: int
    address: str
    port: int
    store: dist.Store


def find_launcher(env: Mapping[str, str]) -> Launcher:
    """The innermost one: torchrun may run under mpirun, and either under srun."""
    inherited = EXPORTED in env and env[EXPORTED] == env.get("MASTER_PORT")
    process, _, identity = env.get(RANK_PROCESS, "").partition(" ")
    if inherited and identity == launcher_identity(env) and process != str(os.getpid()):
        return "python"
    has_torch_variables = "RANK" in env and "WORLD_SIZE" in env and not inherited
    if has_torch_variables and "TORCHELASTIC_RUN_ID" in env:
        return "torchrun"
    if "OMPI_COMM_WORLD_SIZE" in env or "MPI_LOCALNRANKS" in env:
        return "mpirun"
    if has_torch_variables:
        return "torchrun"
    if "SLURM_STEP_NUM_TASKS" in env and "SLURM_PROCID" in env:
        return "python" if _typed_into_sruns_shell(env) else "srun"
    return "mpirun" if "PMI_SIZE" in env else "python"


def _typed_into_sruns_shell(env: Mapping[str, str]) -> bool:
    """`srun --pty bash` gives the first task a terminal, and the others no command to run.

    A shell at a terminal starts each command in a new process group. A task and its scripts stay in the task's.
    """
    if "SLURM_PTY_PORT" not in env or env["SLURM_PROCID"] != "0":
        return False
    try:
        return os.getpgid(int(env["SLURM_TASK_PID"])) != os.getpgrp()
    except (KeyError, ValueError, OSError):
        return True


def launcher_identity(env: Mapping[str, str]) -> str:
    return ",".join(env.get(name, "") for name in _IDENTIFYING)


def rendezvous(timeout: float) -> Rendezvous:
    join = {"torchrun": _under_torchrun, "mpirun": _under_mpirun, "srun": _under_srun, "python": _alone}
    return join[find_launcher(os.environ)](timeout)


def _alone(timeout: float) -> Rendezvous:
    return Rendezvous(0, 1, 0, 1, LOOPBACK, 0, dist.HashStore())


def _under_torchrun(timeout: float) -> Rendezvous:
    env = os.environ
    rank, size = int(env["RANK"]), int(env["WORLD_SIZE"])
    if size == 1:
        return _alone(timeout)
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if not env.get(name)]:
        raise RuntimeError(
            f"RANK and WORLD_SIZE are set, but not {' and '.join(missing)}. "
            "Set those too, or unset all and start the job with mpirun, srun or torchrun."
        )
    address, port = env["MASTER_ADDR"], int(env["MASTER_PORT"])
    serves = rank == 0 and env.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    store = _serve(address, port, timeout) if serves else _connect(address, port, timeout)
    # torchrun keeps its store when it restarts the ranks.
    attempt = dist.PrefixStore(f"attempt{env.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    local_rank, local_size = int(env.get("LOCAL_RANK", rank)), int(env.get("LOCAL_WORLD_SIZE", size))
    return Rendezvous(rank, size, local_rank, local_size, address, port, attempt)


def first_host(node_list: str) -> str:
    """`gpu[03-05,09],big7` begins with `gpu03`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]


def tasks_per_node(counts: str) -> list[int]:
    """`4(x2),3` is 4, 4, 3."""
    return [int(n) for n, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", counts) for _ in range(int(times or 1))]


def _under_srun(timeout: float) -> Rendezvous:
    env = os.environ
    rank, size = int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"])
    if size == 1:
        return _alone(timeout)
    counts = tasks_per_node(env["SLURM_STEP_TASKS_PER_NODE"])
    job, step = int(env["SLURM_JOB_ID"]), int(env["SLURM_STEP_ID"])
    address = env.get("MASTER_ADDR") or (LOOPBACK if len(counts) == 1 else first_host(env["SLURM_STEP_NODELIST"]))
    # Ranks cannot talk yet, so the port follows from the step. It lies below those that the kernel hands out.
    port = int(env.get("MASTER_PORT") or 12000 + (job * 61 + step) % 20000)
    store = dist.PrefixStore(f"{job}.{step}", (_serve if rank == 0 else _connect)(address, port, timeout))
    return Rendezvous(rank, size, int(env["SLURM_LOCALID"]), counts[int(env["SLURM_NODEID"])], address, port, store)


def _under_mpirun(timeout: float) -> Rendezvous:
    env = os.environ
    # With -pmi-port, MPICH tells only how many ranks this host has.
    exact = env.get("OMPI_COMM_WORLD_SIZE") or env.get("PMI_SIZE")
    started = int(exact or env["MPI_LOCALNRANKS"])
    if exact and started == 1:
        return _alone(timeout)
    ours = "mpi4py.MPI" not in sys.modules
    MPI = _import_mpi(ours)
    library = ctypes.CDLL(MPI.__file__)
    with _deadline(timeout, started):
        if not MPI.Is_initialized():
            # Through ctypes, which lets go of the GIL while this waits for the other ranks.
            library.MPI_Init_thread(None, None, MPI.THREAD_MULTIPLE, ctypes.byref(ctypes.c_int()))
            if sys.modules["mpi4py"].rc.errors == "exception":  # As its own start-up would. MPI's default is to abort.
                MPI.COMM_SELF.Set_errhandler(MPI.ERRORS_RETURN)
                MPI.COMM_WORLD.Set_errhandler(MPI.ERRORS_RETURN)
        world = MPI.COMM_WORLD
        if world.size != started if exact else world.size < started:
            raise RuntimeError(
                f"mpirun started {started} ranks, but mpi4py sees {world.size}: it has loaded another MPI "
                f"({MPI.get_vendor()[0]}). Use that MPI's mpirun, or {_POINT_AT_LIBRARY}."
            )
        rank, size, hosts = world.rank, world.size, world.allgather(socket.gethostname())
        address = LOOPBACK if len(set(hosts)) == 1 else env.get("MASTER_ADDR") or hosts[0]
        server = _serve(address, 0, timeout) if rank == 0 else None
        address, port = world.bcast(server and (address, server.port))
    # MPI_Finalize waits for all ranks, so a rank that exits early would never get to show its status.
    if hasattr(library, "ompi_async_mpi_finalize"):
        ctypes.c_bool.in_dll(library, "ompi_async_mpi_finalize").value = True
    elif ours:
        MPI.Finalize()
    store = server or _connect(address, port, timeout)
    return Rendezvous(rank, size, hosts[:rank].count(hosts[rank]), hosts.count(hosts[rank]), address, port, store)


def _import_mpi(first: bool) -> Any:
    """mpi4py's MPI module. If this is its `first` import, that does not start MPI."""
    try:
        import mpi4py
    except ImportError as error:
        raise RuntimeError("Starting under mpirun needs mpi4py: pip install mpi4py, or use torchrun.") from error
    if first:
        mpi4py.rc.initialize, mpi4py.rc.finalize = False, True
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise RuntimeError(
            f"mpi4py cannot load an MPI. Add its folder to LD_LIBRARY_PATH, or {_POINT_AT_LIBRARY}."
        ) from error
    if MPI.Is_finalized():
        raise RuntimeError(
            "The ranks meet through MPI, which is finalized. Call distfuse.init() before MPI.Finalize()."
        )
    return MPI


@contextlib.contextmanager
def _deadline(timeout: float, size: int) -> Iterator[None]:
    """MPI's start-up waits for ever, and does not say for whom. Ranks on one host sign in at mpirun's job folder."""
    env = os.environ
    folder = None
    if env.get("OMPI_COMM_WORLD_LOCAL_SIZE") == str(size) and Path(env.get("PMIX_SERVER_TMPDIR", "/-")).is_dir():
        folder = Path(env["PMIX_SERVER_TMPDIR"], f"distfuse-{env.get('PMIX_NAMESPACE')}")
        folder.mkdir(exist_ok=True)
        (folder / env["OMPI_COMM_WORLD_RANK"]).touch()

    def give_up() -> None:
        missing = [rank for rank in range(size) if folder and not (folder / str(rank)).exists()]
        print(never_arrived(missing, timeout), file=sys.stderr, flush=True)
        os._exit(1)

    timer = threading.Timer(timeout, give_up)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def never_arrived(ranks: list[int], timeout: float) -> str:
    return (
        f"After {timeout:g} s, {name_ranks(ranks) if ranks else 'some ranks'} never arrived at distfuse.init(). "
        "Every rank must call it; if they are only slow, raise its timeout."
    )


def _serve(address: str, port: int, timeout: float) -> dist.TCPStore:
    try:
        listener = listen(address, port)
    except OSError as error:
        raise RuntimeError(f"Rank 0 cannot listen on port {port} ({error}). Set MASTER_PORT to a free one.") from error
    port, patience = listener.getsockname()[1], timedelta(seconds=timeout)
    return dist.TCPStore(
        address, port, is_master=True, timeout=patience, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def _connect(address: str, port: int, timeout: float) -> dist.TCPStore:
    try:
        return dist.TCPStore(address, port, is_master=False, timeout=timedelta(seconds=timeout))
    except dist.DistError as error:
        raise RuntimeError(
            f"{never_arrived([0], timeout)} If {address} is not its address from here, set MASTER_ADDR."
        ) from error
