"""A stand-in for `python` that forks from a process which has imported torch and transformers, saving ten seconds.

    subprocess.run([forking.PYTHON, "train.py"], env=..., cwd=...)

The stand-in hands its arguments, environment, folder and open files to the server. It passes signals on, and ends as
its fork does, so launchers such as mpirun take one for the other. A fork's `sys.executable` is the stand-in too.
distfuse is imported anew in each fork. A test of what happens while the others are imported needs the real interpreter.
"""

import contextlib
import marshal
import os
import signal
import socket
import sys

VARIABLE = "DISTFUSE_TEST_PYTHON"
PYTHON = os.environ.get(VARIABLE, sys.executable)
PRELOADED = (
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.run",
    "transformers.models.llama.modeling_llama",
    "transformers.trainer",
    "peft",
    "bitsandbytes",
)
PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextlib.contextmanager
def serving():
    """Makes `PYTHON` the stand-in, here and in the processes started meanwhile. Imports wait for the first call."""
    import shlex
    import subprocess
    import tempfile
    from pathlib import Path

    global PYTHON
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        address, stand_in = f"{folder}/socket", Path(folder, "python")
        listener.bind(address)
        listener.listen(64)
        stand_in.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-IS", __file__, "call", address])} "$@"\n')
        stand_in.chmod(0o700)
        PYTHON = os.environ[VARIABLE] = str(stand_in)
        read_at_import = {"OMP_NUM_THREADS": "1", "HF_MODULES_CACHE": f"{folder}/modules"}
        command = [sys.executable, "-P", __file__, "serve", str(listener.fileno())]
        options = {"stdin": subprocess.PIPE, "pass_fds": [listener.fileno()], "process_group": 0}
        with subprocess.Popen(command, env=os.environ | read_at_import, **options) as server:
            listener.close()  # If the server dies, calls fail and do not wait.
            try:
                yield
            finally:
                server.kill()
                PYTHON = sys.executable
                del os.environ[VARIABLE]


def open_files():
    for number in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # The listing's own.
            if os.get_inheritable(number):
                yield number


def call(address, *arguments):
    if arguments[0].startswith("-") and arguments[0] not in ("-c", "-m", "-u"):
        os.execv(sys.executable, [sys.executable, *arguments])
    files = list(open_files())
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect(address)
        socket.send_fds(server, [marshal.dumps((arguments, dict(os.environ), os.getcwd(), files))], files)
        for number in PASSED_ON:
            signal.signal(number, lambda number, _: server.send(bytes([number])))
        status = int(server.recv(16))
    if status < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status)


def serve(listener):
    """Returns only in a fork, with the request and its files. Ends when its input does."""
    import gc
    import importlib
    import logging
    import select

    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        gc.disable()
        logging.disable(logging.WARNING)  # No test's output would hold them.
        for name in PRELOADED:
            with contextlib.suppress(ModuleNotFoundError):
                importlib.import_module(name)
        if conversions := sys.modules.get("transformers.conversion_mapping"):
            conversions.get_checkpoint_conversion_mapping("llama")  # The first call compiles a thousand patterns.
        logging.disable(logging.NOTSET)
        gc.freeze()
        gc.enable()
        with listener.accept()[0] as caller:
            if between := os.fork():
                os.waitpid(between, 0)
                continue
            listener.close()
            if os.fork():  # Twice, so that the server has no child to wait for.
                os._exit(0)
            request, files, *_ = socket.recv_fds(caller, 2**20, 64)
            if fork := os.fork():
                for file in files:
                    os.close(file)
                watch(fork, caller)
            return *marshal.loads(request), files
    sys.exit()


def watch(fork, caller):
    import threading

    def pass_signals_on():
        with contextlib.suppress(OSError):
            while number := caller.recv(1):
                os.kill(fork, number[0])
        with contextlib.suppress(ProcessLookupError):
            os.kill(fork, signal.SIGKILL)

    threading.Thread(target=pass_signals_on, daemon=True).start()
    status = os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])
    with contextlib.suppress(OSError):
        caller.send(str(status).encode())
    os._exit(0)


def become(arguments, environment, folder, numbers, files):
    """Does what `python [-u] (-c CODE | -m MODULE | SCRIPT) ...` does."""
    import fcntl
    import gc
    import runpy
    import types

    out_of_the_way = [fcntl.fcntl(file, fcntl.F_DUPFD, max(numbers) + 1) for file in files]
    for file in files:
        os.close(file)
    for file, number in zip(out_of_the_way, numbers):
        os.dup2(file, number)
        os.close(file)
    os.chdir(folder)
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    os.environ.clear()
    os.environ.update(environment)
    gc.set_threshold(50_000)

    first, *rest = arguments[arguments[0] == "-u" :]
    unbuffered = arguments[0] == "-u" or bool(environment.get("PYTHONUNBUFFERED"))
    for name, number in [("stdout", 1), ("stderr", 2)]:  # The server's have found out whether its own files can seek.
        stream = open(number, "w", buffering=1 if unbuffered or number == 2 else -1, closefd=False)  # noqa: SIM115
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    start = {"-c": "", "-m": folder}.get(first, os.path.dirname(os.path.abspath(first)))
    paths = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    sys.path[:] = [start, *paths, *(path for path in sys.path if path not in inherited)]
    sys.executable = PYTHON
    if first == "-c":
        sys.argv[:] = [first, *rest[1:]]
        sys.modules["__main__"] = main = types.ModuleType("__main__")
        exec(rest[0], vars(main))
    elif first == "-m":
        sys.argv[:] = rest
        sys.modules.pop(rest[0], None)
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv[:] = [first, *rest]
        runpy.run_path(first, run_name="__main__")


@contextlib.contextmanager
def skipping_teardown():
    """Ends the process after its exit handlers. Freeing the modules would copy the server's memory, for a second.

    The ranks of a job end as usual, as their process groups might crash on the way.
    """
    import atexit

    status = None

    @atexit.register  # Before all others, so that it runs last.
    def end():
        if isinstance(status, int) and os.environ.get("WORLD_SIZE", "1") == "1":
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(status)

    try:
        yield
        status = 0
    except SystemExit as leaving:
        status = leaving.code or 0
        raise


if __name__ == "__main__":
    if sys.argv[1] == "call":
        call(*sys.argv[2:])
    with skipping_teardown():
        become(*serve(socket.socket(fileno=int(sys.argv[2]))))
