"""Tests marked `mpi` run on every rank of `mpirun -np 2 pytest --only-mpi`. Plain pytest runs all the others."""


def pytest_addoption(parser):
    parser.addoption("--only-mpi", action="store_true", help="run the tests marked mpi, and only those")


def pytest_configure(config):
    config.addinivalue_line("markers", "mpi: runs on every rank, under `mpirun pytest --only-mpi`")
    if config.getoption("--only-mpi"):
        import distfuse

        distfuse.init()  # Before pytest captures stderr, where the reason for ending a job goes.


def pytest_collection_modifyitems(config, items):
    only_mpi = config.getoption("--only-mpi")
    config.hook.pytest_deselected(items=[item for item in items if bool(item.get_closest_marker("mpi")) != only_mpi])
    items[:] = [item for item in items if bool(item.get_closest_marker("mpi")) == only_mpi]
