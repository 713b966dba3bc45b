"""Plain pytest runs the tests that have neither of two marks.

Those marked `mpi` run on every rank of `mpirun -np 2 pytest --only-mpi`. Those marked `long` run with `--long`.
"""

import contextlib
import gc
import os
import tempfile

import pytest
import torch

from tests import forking

SHARED_CACHE = "DISTFUSE_TEST_CACHE"
os.environ["HF_HUB_OFFLINE"] = "1"  # Importing bitsandbytes asks the Hub for a kernel.

gc.set_threshold(50_000)  # Tracing makes so many objects that collecting at the usual rate takes a tenth of the time.


@pytest.fixture(params=["triton"] if torch.cuda.is_available() else ["interpreter", "reference"])
def executor(request, monkeypatch):
    monkeypatch.setenv("DISTFUSE_EXECUTOR", request.param)
    return request.param


@pytest.fixture
def kernels(monkeypatch):
    """Generated kernels do the work, on whatever device there is."""
    monkeypatch.setenv("DISTFUSE_EXECUTOR", "triton" if torch.cuda.is_available() else "interpreter")


def pytest_addoption(parser):
    parser.addoption("--only-mpi", action="store_true", help="run the tests marked mpi, and only those")
    parser.addoption("--long", action="store_true", help="run the tests marked long too")
    parser.addoption("--gpu", action="store_true", help="fail without a GPU, where its tests would be skipped")


def pytest_configure(config):
    config.addinivalue_line("markers", "mpi: runs on every rank, under `mpirun pytest --only-mpi`")
    config.addinivalue_line("markers", "long: part of a sweep, of which a representative runs without `--long`")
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


def pytest_collection_modifyitems(config, items):
    def wanted(item):
        mpi, long = (bool(item.get_closest_marker(name)) for name in ("mpi", "long"))
        return mpi == config.getoption("--only-mpi") and (not long or config.getoption("--long"))

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


def pytest_collection_finish():
    gc.freeze()  # What the imports made stays, and need not be visited by every full collection.
