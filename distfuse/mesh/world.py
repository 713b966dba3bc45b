"""Start-up: join the job's other ranks, whichever launcher started them."""

from __future__ import annotations

import atexit
import json
import math
import os
import socket
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

if TYPE_CHECKING:
    from distfuse.mesh.launchers import Rendezvous

DEFAULT_TIMEOUT = 600.0
# The backend's own timeout names no rank, so it must come after ours.
BACKEND_MARGIN = 30.0


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    local_rank: int
    device: torch.device
    timeout: float = DEFAULT_TIMEOUT


# Other libraries' part in start-up. Listeners hear the job's size, the device, and whether its variables were exported.
ASKS_FOR_CPU: list[Callable[[], bool]] = []
ON_JOINING: list[Callable[[int, torch.device, bool], None]] = []

_world: World | None = None


def init(timeout: float | None = None) -> World:
    """Joins the job and makes torch's default process group. Later calls return the same world.

    `timeout` is how many seconds a rank waits for another, here or in a collective, before the job ends with an error.
    It defaults to `DISTFUSE_TIMEOUT`, or 600.
    """
    global _world
    if _world is None:
        _world = _join(_seconds(os.environ.get("DISTFUSE_TIMEOUT", DEFAULT_TIMEOUT) if timeout is None else timeout))
    elif timeout is not None and _seconds(timeout) != _world.timeout:
        raise ValueError(f"The timeout is already {_world.timeout:g} s. Pass it to the first distfuse.init() call.")
    elif not dist.is_initialized():
        if _world.size > 1:
            raise RuntimeError("The process group was destroyed, and ranks join only once. Destroy it last, or never.")
        _world = _join(_world.timeout)
    return _world


def _seconds(timeout: float | str) -> float:
    try:
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else float(timeout)
    except (TypeError, ValueError):
        seconds = math.nan
    if not 0 < seconds < 1e9:
        raise ValueError(f"The timeout (or DISTFUSE_TIMEOUT) must be a positive number of seconds, not {timeout!r}.")
    return seconds


def _join(timeout: float) -> World:
    from distfuse.mesh import failures, launchers

    adopted = dist.is_initialized()
    job = _rendezvous_of_existing_group() if adopted else launchers.rendezvous(timeout)
    device = torch.device("cpu")
    on_gpu = not any(asks() for asks in ASKS_FOR_CPU)
    if adopted:  # `get_backend` is "undefined" for a group that was made without naming one.
        backends = dist.get_backend_config()
        on_gpu = "nccl" in backends and (on_gpu or "cpu:" not in backends)
    if on_gpu and torch.cuda.is_available():
        device = torch.device("cuda", job.local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    store = dist.PrefixStore("distfuse", job.store)
    places = _meet(store, job, device, timeout) if job.size > 1 else []
    one_host = len({host for host, _ in places}) == 1
    if places and not adopted:
        _export(job, device)
    if device.type == "cuda" and len(set(places)) < len(places):
        _share_gpus(job.rank, one_host)
    _warn_if_bound()
    for listener in ON_JOINING:
        listener(job.size, device, bool(places) and not adopted)
    if not adopted:
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            store=dist.PrefixStore("default_pg", job.store),
            rank=job.rank,
            world_size=job.size,
            timeout=timedelta(seconds=timeout + BACKEND_MARGIN),
            device_id=device if device.type == "cuda" and job.size > 1 else None,
        )
        if job.size == 1:
            atexit.register(_leave_alone, os.getpid())
    if places:
        address = launchers.LOOPBACK if one_host else job.address or places[0][0]
        check_collectives = os.environ.get("DISTFUSE_CHECK_COLLECTIVES") != "0"
        failures.watch(store, address, job.rank, job.size, timeout, check_collectives)
        # Rank 0 holds the store, so it may not leave before the others have read from it.
        if store.add("watched", 1) == job.size:
            store.set("all watched", "")
        if job.rank == 0:
            store.wait(["all watched"])
    return World(job.rank, job.size, job.local_rank, device, timeout)


def _leave_alone(process: int) -> None:
    """NCCL warns of a group that is left standing. With other ranks, destroying it could wait for them for ever."""
    if os.getpid() == process and dist.is_initialized() and dist.get_world_size() == 1:
        dist.destroy_process_group()


def _rendezvous_of_existing_group() -> Rendezvous:
    from distfuse.internals.distributed_api import default_store
    from distfuse.mesh.launchers import Rendezvous

    env, rank, size = os.environ, dist.get_rank(), dist.get_world_size()
    local_rank = int(env.get("LOCAL_RANK", torch.cuda.current_device() if torch.cuda.is_available() else rank))
    local_size = int(env.get("LOCAL_WORLD_SIZE", size))
    return Rendezvous(rank, size, local_rank, local_size, env.get("MASTER_ADDR", ""), 0, default_store())


def _meet(store: dist.Store, job: Rendezvous, device: torch.device, timeout: float) -> list[tuple[str, str]]:
    """Every rank's host and GPU."""
    from distfuse.mesh.launchers import never_arrived

    gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""
    keys = [f"place/{rank}" for rank in range(job.size)]
    store.set(keys[job.rank], json.dumps([socket.gethostname(), gpu]))
    try:
        store.wait(keys, timedelta(seconds=timeout))
    except dist.DistStoreError:
        missing = [rank for rank, key in enumerate(keys) if not store.check([key])]
        raise RuntimeError(never_arrived(missing, timeout)) from None
    return [tuple(json.loads(place)) for place in store.multi_get(keys)]


def _export(job: Rendezvous, device: torch.device) -> None:
    """Without torchrun's variables, training libraries silently train one copy per rank."""
    from distfuse.mesh.launchers import EXPORTED, RANK_PROCESS, find_launcher, launcher_identity

    if find_launcher(os.environ) != "torchrun":
        os.environ.update({EXPORTED: str(job.port), RANK_PROCESS: f"{os.getpid()} {launcher_identity(os.environ)}"})
    os.environ.update(
        RANK=str(job.rank),
        WORLD_SIZE=str(job.size),
        LOCAL_RANK=str(job.local_rank),
        LOCAL_WORLD_SIZE=str(job.local_size),
        MASTER_ADDR=job.address,
        MASTER_PORT=str(job.port),
    )
    if device.type == "cpu" and "OMP_NUM_THREADS" not in os.environ:  # Each rank would take every core of the host.
        threads = max(1, min(torch.get_num_threads(), (os.cpu_count() or 1) // job.local_size))
        torch.set_num_threads(threads)
        os.environ["OMP_NUM_THREADS"] = str(threads)


def _share_gpus(rank: int, one_host: bool) -> None:
    """NCCL refuses two ranks on one GPU, unless it takes them for different hosts."""
    os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-rank{rank}"
    if one_host:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_IB_DISABLE", "1")
    if rank == 0:
        warnings.warn(
            "Ranks outnumber GPUs, so they share them and talk through sockets: results are right, timings mean "
            "nothing. For speed, start one rank per GPU.",
            stacklevel=4,
        )


def _warn_if_bound() -> None:
    from distfuse.mesh.launchers import find_launcher

    launcher = find_launcher(os.environ)
    if launcher not in ("mpirun", "srun") or not hasattr(os, "sched_getaffinity"):
        return
    allowed = os.sched_getaffinity(0)
    if len(allowed) < (os.cpu_count() or 1) and len({_core_of(cpu) for cpu in allowed}) == 1:
        cure = "--bind-to none" if launcher == "mpirun" else "--cpus-per-task"
        warnings.warn(
            f"{launcher} has bound this rank to one core, which slows compiling and data loading. Pass {cure}.",
            stacklevel=4,
        )


def _core_of(cpu: int) -> str:
    """Two hardware threads of one core count as one."""
    try:
        with open(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") as file:
            return file.read()
    except OSError:
        return str(cpu)
