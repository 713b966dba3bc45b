"""A rank does not shut its interpreter down under one of gloo's threads, which would abort it."""

import hashlib
import threading
from pathlib import Path

import torch
import torch.distributed as dist

from distfuse.mesh import watch


def test_the_end_waits_for_a_busy_thread_with_the_name_that_gloo_gives_its_own(monkeypatch):
    monkeypatch.setattr(watch, "SETTLING_SECONDS", 60)
    group = dist.ProcessGroupGloo(dist.HashStore(), 0, 1)
    group.allreduce([torch.ones(1)]).wait()
    names = [path.read_text().strip() for path in Path("/proc/self/task").glob("*/comm")]
    name = next(name for name in names if "runloop" in name)
    started, done = threading.Event(), threading.Event()

    def work():
        Path("/proc/thread-self/comm").write_text(name)
        started.set()
        hashlib.pbkdf2_hmac("sha256", b"", b"", 2_000_000)  # Runs without the GIL.
        done.set()

    threading.Thread(target=work).start()
    started.wait()
    watch._let_gloo_settle()
    assert done.is_set()
