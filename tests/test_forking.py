"""Other tests take the stand-in for the interpreter, so the two must not differ."""

import os
import signal
import subprocess
import sys

import pytest

from tests import forking

SHOW = """
import atexit, os, sys
atexit.register(print, "at exit")
print(__name__, sys.argv[1:], os.getcwd(), os.environ["GIVEN"], "HOME" in os.environ, sys.path[:2], input())
"""


@pytest.mark.parametrize("how", [["-c", SHOW], ["-u", "-m", "show"], ["show.py"]], ids=["code", "module", "script"])
def test_a_fork_gets_what_the_interpreter_would(how, tmp_path):
    (tmp_path / "show.py").write_text(SHOW)
    options = {"cwd": tmp_path, "env": {"GIVEN": "a b", "PYTHONPATH": "/nowhere"}, "input": b"typed\n"}
    pythons = forking.PYTHON, sys.executable
    got, want = (subprocess.check_output([python, *how, "-h", "c d"], **options) for python in pythons)
    assert got == want


@pytest.mark.parametrize(
    ("code", "status", "error"),
    [("1 / 0", 1, "ZeroDivisionError"), ("exit(7)", 7, ""), ("import os; os.kill(os.getpid(), 9)", -9, "")],
)
def test_the_stand_in_ends_as_its_fork_does(code, status, error):
    done = subprocess.run([forking.PYTHON, "-c", code], capture_output=True, text=True)
    assert done.returncode == status and error in done.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_the_stand_in_ends_its_fork(number):
    code = "import time; print(flush=True); time.sleep(60); print('still here')"
    with subprocess.Popen([forking.PYTHON, "-c", code], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        os.kill(process.pid, number)
        assert (process.stdout.read(), process.wait()) == (b"", -number)
