import pytest
import torch
from torch import view_as_complex, view_as_real

SPELLINGS = {
    "rotation": lambda x, turn, angle: view_as_real(view_as_complex(x) * turn.unsqueeze(1).to(x.device)).flatten(2),
    "polar": lambda x, turn, angle: view_as_real(torch.polar(angle.exp(), angle)[:, None] * view_as_complex(x).conj()),
    "with reals": lambda x, turn, angle: view_as_real(angle - 2 * turn.view(4, 5).transpose(0, 1) * x[0, 0, 0, 0] + 1),
    "made of parts": lambda x, turn, angle: view_as_real(torch.complex(angle, x[0, 0, 0, :1]) - turn * turn),
}


def operands(learned=False):
    torch.manual_seed(0)
    turn = torch.randn(5, 4, dtype=torch.complex64, requires_grad=learned)
    return torch.randn(5, 3, 4, 2, requires_grad=True), turn, torch.randn(5, 4)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_complex_arithmetic_runs_in_kernels(compiled_like_eager, spelling):
    graph, _ = compiled_like_eager(SPELLINGS[spelling], operands())
    assert all("= input(" in line for line in graph.splitlines() if "complex64" in line)


def test_a_complex_parameter_gets_its_gradient(compiled_like_eager):
    compiled_like_eager(SPELLINGS["rotation"], operands(learned=True))


def test_a_write_in_between_leaves_it_to_torch(compiled_like_eager):
    def overwritten(x, turn, _angle):
        x = x.clone()
        pairs = view_as_complex(x)
        x *= 2
        return view_as_real(pairs * turn[:, None])

    assert "written in place" in compiled_like_eager(overwritten, operands(), fallbacks=True)[1]
