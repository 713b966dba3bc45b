import pytest
import torch

import distfuse

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def _results(function, arguments):
    arguments = [x.detach().to(DEVICE).requires_grad_(x.requires_grad) for x in arguments]
    torch.manual_seed(0)
    out = function(*arguments)
    outs = out if isinstance(out, tuple) else (out,)
    total = sum((x * torch.arange(x.numel(), device=DEVICE).view(x.shape).sin()).sum() for x in outs)
    return outs, torch.autograd.grad(total, [x for x in arguments if x.requires_grad])


@pytest.fixture
def compiled_like_eager():
    """Compares results and gradients on each list of arguments. Gives the last graph's IR and what was declined."""

    def check(function, *argument_lists, eager=None, tolerance=1e-4, fallbacks=False):
        compiled = distfuse.jit(function, strict=True)
        for arguments in argument_lists:
            got, expected = _results(compiled, arguments), _results(eager or function, arguments)
            torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance)
        explanation = distfuse.explain(compiled)
        assert bool(explanation.fallbacks) == fallbacks and not explanation.graph_breaks
        graph = explanation.graphs[-1]
        lines = [line for line in graph.stages["lowered"].splitlines() if not line.lstrip().startswith("#")]
        return "\n".join(lines), " ".join(graph.declined)

    return check
