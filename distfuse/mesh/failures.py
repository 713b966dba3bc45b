"""A rank's side of failure handling: report to the watchdog, and obey its verdict."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import json
import os
import queue
import secrets
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import TracebackType
from typing import Any

import torch.distributed as dist

from distfuse.internals import distributed_api
from distfuse.mesh import watchdog

# The rank at fault goes first, so that the launcher names it, with its signal, and not a bystander.
CULPRIT_GRACE, BYSTANDER_GRACE = 1.5, 3.0
SETTLING_SECONDS = 5.0
REMEMBERED_STEPS = 1 << 16


def listen(address: str, port: int = 0) -> socket.socket:
    """A job on one host is not reachable from others."""
    if address in ("127.0.0.1", "localhost"):
        return socket.create_server(("127.0.0.1", port), backlog=4096)
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096)
    return socket.create_server(("", port), backlog=4096)


def start_watchdog(address: str, size: int, timeout: float) -> tuple[int, str]:
    token = secrets.token_hex(16)
    with listen(address) as listener:
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", watchdog.__file__, str(listener.fileno()), str(size), str(timeout)],
            pass_fds=[listener.fileno()],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # It ends by itself, when the last rank has hung up.
        )
        threading.Thread(target=process.communicate, args=(token.encode() + b"\n",), daemon=True).start()
        return listener.getsockname()[1], token


def _send_exit_status(connection: socket.socket) -> None:
    """srun and MPICH let a job run on after a non-zero exit, and Python's exit handlers are not told the status.

    glibc's are: it calls `handler(status, argument)`, which is the signature of `fputc`.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):
        libc.fdopen.restype = ctypes.c_void_p
        if stream := libc.fdopen(os.dup(connection.fileno()), b"w"):
            libc.on_exit(libc.fputc, ctypes.c_void_p(stream))


def _let_gloo_settle() -> None:
    """gloo's threads let go of a collective's tensors after it has returned, and need the GIL for that.

    One that asks for it while the interpreter shuts down aborts the process. So wait until none has work left.
    """

    def is_running(thread: Path) -> bool:
        with contextlib.suppress(OSError):  # It may have ended.
            name, _, rest = (thread / "stat").read_text().rpartition(") ")
            return "gloo_runloop" in name and rest.startswith(("R", "D"))  # D: it waits for a page from disk.
        return False

    deadline, quiet = time.monotonic() + SETTLING_SECONDS, 0
    while quiet < 3 and time.monotonic() < deadline:
        time.sleep(0.002)
        quiet = 0 if any(map(is_running, Path("/proc/self/task").glob("*"))) else quiet + 1


class Line:
    """This rank's connection to the watchdog."""

    def __init__(self, address: str, port: int, token: str, rank: int, timeout: float) -> None:
        self.socket = socket.create_connection((address, port), timeout)
        self.socket.settimeout(None)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.sendall(f"{token} {rank}\n".encode())
        self.pid, self.timeout = os.getpid(), timeout
        self.stderr = os.dup(2)  # The verdict must be seen even if the program redirects its output later.
        self.lock = threading.Lock()
        self.replies: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.verdict: str | None = None
        self.culprit = self.ended = False
        self.groups: set[str] = set()
        self.last: tuple[str, str, str] | None = None
        self.familiar: set[int] = set()
        threading.Thread(target=self._obey, name="distfuse-watch", daemon=True).start()

    def enter(self, group: str, members: Sequence[int], op: str, mark: str) -> None:
        """Announces a collective. A new step of the sequence waits for the watchdog; a familiar one does not."""
        if self.ended:
            return
        if group not in self.groups:
            self.groups.add(group)
            self._send({"group": group, "members": list(members)}, wait=False)
        step, self.last = hash((self.last, group, op, mark)), (group, op, mark)
        self._send({"group": group, "op": op, "mark": mark}, wait=step not in self.familiar)
        if self.verdict:
            raise RuntimeError(f"distfuse ends the job: {self.verdict}")
        if len(self.familiar) > REMEMBERED_STEPS:
            self.familiar.clear()
        self.familiar.add(step)

    def raised(self, error: BaseException) -> None:
        if os.getpid() == self.pid:
            self._send({"raised": traceback.format_exception_only(error)[0].strip()[:2000]}, wait=True)

    def end(self) -> None:
        if os.getpid() != self.pid:
            return
        self._send({"ended": True}, wait=True)
        self.ended = True
        if self.verdict:
            time.sleep(2 * BYSTANDER_GRACE)  # The watching thread ends the process, in its turn and non-zero.
        _let_gloo_settle()
        _send_exit_status(self.socket)

    def close_in_child(self) -> None:
        """A forked data loader must not keep the line open after its rank is killed."""
        self.ended = True
        if (descriptor := self.socket.detach()) >= 0:
            os.close(descriptor)

    def _send(self, message: dict[str, Any], wait: bool) -> None:
        with self.lock, contextlib.suppress(OSError):  # The watching thread reports a broken line.
            if self.verdict:
                return
            self.socket.sendall(json.dumps(message | {"reply": wait}).encode() + b"\n")
            if wait:
                try:
                    self.replies.get(timeout=self.timeout)
                except queue.Empty:
                    self.socket.shutdown(socket.SHUT_RDWR)
                    self.replies.get()

    def _obey(self) -> None:
        order = {"verdict": "the watch on rank 0's host was lost.", "culprit": False, "speak": True}
        unread = b""
        with contextlib.suppress(OSError):
            while not self.verdict and (data := self.socket.recv(1 << 16)):
                *lines, unread = (unread + data).split(b"\n")
                for message in map(json.loads, lines):
                    if message:
                        order, self.verdict = message, message["verdict"]
                        break
                    self.replies.put(None)
        if self.ended and not self.verdict:
            return
        self.verdict = str(order["verdict"])
        if order["speak"]:
            with contextlib.suppress(OSError):
                os.write(self.stderr, f"distfuse ends the job: {self.verdict}\n".encode())
        self.replies.put(None)
        time.sleep(CULPRIT_GRACE if order["culprit"] else BYSTANDER_GRACE)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        os._exit(1)  # The main thread may be stuck in a collective, where no exception reaches it.


def watch(store: dist.Store, address: str, rank: int, size: int, timeout: float, check_collectives: bool) -> Line:
    """Call after the process group is made, whose own excepthook must print before ours reports."""
    if rank == 0:
        store.set("watchdog", json.dumps(start_watchdog(address, size, timeout)))
    port, token = json.loads(store.get("watchdog"))
    line = Line(address, port, token, rank, timeout)
    show = sys.excepthook

    def show_and_report(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        try:
            show(kind, error, trace)
        finally:
            line.raised(error)

    sys.excepthook = show_and_report
    if dist.get_backend() == "gloo":
        # After `destroy_process_group`, DDP might free it with the GIL held, and wait for a thread that needs the GIL.
        atexit.register(id, dist.group.WORLD)
    atexit.register(line.end)
    os.register_at_fork(after_in_child=line.close_in_child)
    if check_collectives:
        distributed_api.observe_collectives(lambda c: line.enter(c.group, c.members, c.describe(), c.mark))
    return line
