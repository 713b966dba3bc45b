"""Plain pytest runs the tests that have neither of two marks.

Those marked `mpi` run on every rank of `mpirun -np 2 pytest --only-mpi`. Those marked `long` run with `--long`, or by
themselves with `--only-long`. `long(but=["llama", "*-bf16"])` leaves out the cases with such ids, to stand for a sweep.
"""

import contextlib
import fnmatch
import gc
import importlib
import os
import sys
import tempfile

import pytest
import torch

from tests import forking

SHARED_CACHE = "DISTFUSE_TEST_CACHE"
os.environ["HF_HUB_OFFLINE"] = "1"  # Importing bitsandbytes asks the Hub for a kernel.

gc.set_threshold(50_000)  # Tracing makes so many objects that collecting at the usual rate takes a tenth of the time.


@pytest.fixture(autouse=True)
def seeded():
    """A test's random numbers do not depend on which tests ran before it."""
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="module")
def without_earlier_graphs():
    """A profile prepares every graph that lives, and Dynamo keeps alive many of those that other files compiled."""
    if executables := sys.modules.get("distfuse.compile.runtime.executable"):
        executables.LIVING.clear()
    if logs := sys.modules.get("distfuse.capture.log"):
        logs.LOGS.clear()


@pytest.fixture(params=["triton"] if torch.cuda.is_available() else ["interpreter", "reference"])
def executor(request, monkeypatch):
    monkeypatch.setenv("DISTFUSE_EXECUTOR", request.param)
    return request.param


@pytest.fixture
def kernels(monkeypatch):
    """Generated kernels do the work, on whatever device there is."""
    monkeypatch.setenv("DISTFUSE_EXECUTOR", "triton" if torch.cuda.is_available() else "interpreter")


@pytest.fixture
def no_collector():
    """What is in a reference cycle stays alive."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def bitsandbytes(pytestconfig):
    """Only `make test-gpu` may run on an interpreter that lacks it. Elsewhere that is a failure."""
    (pytest.importorskip if pytestconfig.getoption("--gpu") else importlib.import_module)("bitsandbytes")


def pytest_addoption(parser):
    parser.addoption("--only-mpi", action="store_true", help="run the tests marked mpi, and only those")
    parser.addoption("--long", action="store_true", help="run the tests marked long too")
    parser.addoption("--only-long", action="store_true", help="run the tests marked long, and only those")
    parser.addoption("--gpu", action="store_true", help="fail without a GPU, where its tests would be skipped")


def pytest_configure(config):
    config.addinivalue_line("markers", "mpi: runs on every rank, under `mpirun pytest --only-mpi`")
    config.addinivalue_line("markers", "long(but=[]): runs only with `--long`, but for the cases with such ids")
    if config.getoption("--gpu") and not torch.cuda.is_available():
        raise pytest.UsageError(f"--gpu: torch {torch.__version__} finds no CUDA GPU")
    if SHARED_CACHE not in os.environ:  # Workers, and the jobs that tests start, inherit both of these.
        shared = contextlib.ExitStack()
        config.add_cleanup(shared.close)
        os.environ[SHARED_CACHE] = shared.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        if not torch.cuda.is_available():  # CUDA does not survive a fork.
            shared.enter_context(forking.serving())
    os.environ["DISTFUSE_CACHE_DIR"] = os.environ[SHARED_CACHE]
    if config.getoption("--only-mpi"):
        import distfuse

        distfuse.init()  # Before pytest captures stderr, where the reason for ending a job goes.


def pytest_ignore_collect(collection_path, config):
    """Every rank would import every file, to run a tenth of them."""
    if config.getoption("--only-mpi") and collection_path.match("test_*.py"):
        return "mark.mpi" not in collection_path.read_text() or None


def representatives(item):
    mark = item.get_closest_marker("long")
    return mark.kwargs.get("but", ()) if mark else ()


def is_long(item):
    kept = any(fnmatch.fnmatchcase(item.callspec.id, pattern) for pattern in representatives(item))
    return bool(item.get_closest_marker("long")) and not kept


def check_representatives(items):
    """Renaming a case must not take a whole sweep out of `make test`."""
    represented = {item.function for item in items if not is_long(item)}
    for item in items:
        if item.function not in represented:
            raise pytest.UsageError(f"{item.nodeid}: no case is named {representatives(item)}, as `long` expects")


def pytest_collection_modifyitems(config, items):
    def wanted(item):
        length_fits = config.getoption("--long") or is_long(item) == config.getoption("--only-long")
        return length_fits and bool(item.get_closest_marker("mpi")) == config.getoption("--only-mpi")

    if config.args_source is config.ArgsSource.TESTPATHS:
        check_representatives([item for item in items if representatives(item)])
    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


def pytest_collection_finish():
    gc.freeze()  # What the imports made stays, and need not be visited by every full collection.


def pytest_runtest_logfinish():
    if not torch.cuda.is_available():  # What is frozen may never be freed, and a GPU's memory is short.
        gc.collect()
        gc.freeze()  # Binding a step collects, and would visit all that Dynamo has kept of the earlier tests.
