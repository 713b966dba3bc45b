import pytest
import torch

from distfuse import FusionDefinition

EXECUTORS = ["reference", "interpreter", *["triton"] * torch.cuda.is_available()]


@pytest.fixture(params=EXECUTORS)
def device(request, monkeypatch):
    monkeypatch.setenv("DISTFUSE_EXECUTOR", request.param)
    torch.manual_seed(0)
    return torch.device("cuda" if request.param == "triton" else "cpu")


@pytest.fixture
def define():
    """A fusion of `build(fd.ops, *values)`, with an input like each of `inputs`."""

    def define(build, inputs, static=False):
        with FusionDefinition() as fd:
            values = [
                fd.from_pytorch(x, static)
                if torch.is_tensor(x)
                else fd.define_scalar(None, fd.define_scalar(x).dtype())
                for x in inputs
            ]
            results = build(fd.ops, *values)
            for result in results if isinstance(results, list | tuple) else [results]:
                fd.add_output(result)
        return fd

    return define


@pytest.fixture
def check(define, device):
    """Compares a fusion with torch on the CPU, and sees that its `repr` builds the same fusion."""

    def check(build, reference, *inputs, static=False, **tolerances):
        placed = [x.to(device) if torch.is_tensor(x) else x for x in inputs]
        fd, want = define(build, placed, static), reference(*inputs)
        got = [x.cpu() for x in fd.execute(placed, device=device)]
        torch.testing.assert_close(
            got, list(want) if isinstance(want, list | tuple) else [want], equal_nan=True, **tolerances
        )
        scope = {}
        exec(fd.repro_script_for(), scope)
        assert repr(scope["fd"]) == repr(fd)
        return fd

    return check
