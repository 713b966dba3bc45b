"""Tests marked `mpi` run on every rank of `mpirun -np 2 pytest --only-mpi`. Plain pytest runs all the others."""

import gc

import pytest
import torch

gc.set_threshold(50_000)  # Tracing makes so many objects that collecting at the usual rate takes a tenth of the time.


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DISTFUSE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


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
    parser.addoption("--gpu", action="store_true", help="fail without a GPU, where its tests would be skipped")


def pytest_configure(config):
    config.addinivalue_line("markers", "mpi: runs on every rank, under `mpirun pytest --only-mpi`")
    if config.getoption("--gpu") and not torch.cuda.is_available():
        raise pytest.UsageError(f"--gpu: torch {torch.__version__} finds no CUDA GPU")
    if config.getoption("--only-mpi"):
        import distfuse

        distfuse.init()  # Before pytest captures stderr, where the reason for ending a job goes.


def pytest_collection_modifyitems(config, items):
    only_mpi = config.getoption("--only-mpi")
    config.hook.pytest_deselected(items=[item for item in items if bool(item.get_closest_marker("mpi")) != only_mpi])
    items[:] = [item for item in items if bool(item.get_closest_marker("mpi")) == only_mpi]
