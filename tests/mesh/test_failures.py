"""A rank does not shut its interpreter down under one of gloo's threads, which would abort it."""

import ctypes
import threading
from pathlib import Path

import torch
import torch.distributed as dist

from distfuse.mesh import failures


def test_the_end_waits_for_a_busy_thread_with_the_name_that_gloo_gives_its_own(monkeypatch):
    monkeypatch.setattr(failures, "SETTLING_SECONDS", 60)
    group = dist.ProcessGroupGloo(dist.HashStore(), 0, 1)
    group.allreduce([torch.ones(1)]).wait()
    names = [path.read_text().strip() for path in Path("/proc/self/task").glob("*/comm")]
    name = next(name for name in names if "runloop" in name)
    # A thread without Python, which spins on a lock: it never sleeps, not even for the GIL.
    libc, lock, busy = ctypes.CDLL(None), ctypes.pointer(ctypes.c_int()), ctypes.c_ulong()
    libc.pthread_spin_init(lock, 0)
    libc.pthread_spin_lock(lock)
    assert libc.pthread_create(ctypes.byref(busy), None, libc.pthread_spin_lock, lock) == 0
    libc.pthread_setname_np(busy, name.encode())
    ending = threading.Thread(target=failures._let_gloo_settle)
    ending.start()
    ending.join(0.3)
    waited = ending.is_alive()
    libc.pthread_spin_unlock(lock)
    libc.pthread_join(busy, None)
    ending.join(30)
    assert waited and not ending.is_alive()
