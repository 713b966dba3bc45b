import pytest
import torch

from distfuse.compile.library.softmax import softmax_statistics
from tests.support import DEVICE, data


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("classes", [1, 5, 17, 8192 + 19])
def test_rows_may_start_anywhere_and_their_neighbours_are_not_counted(classes, dtype):
    torch.manual_seed(0)
    memory = torch.full((2, 5, classes + 2), torch.nan, dtype=dtype, device=DEVICE)
    logits, weights = memory[:, 1:, 1:-1].copy_(data(2, 4, classes) * 3 + 50), data(classes + 1).abs()[1:]
    got = softmax_statistics(logits, weights, scale=0.5, softcap=0.0, spread=True, kernels=True)
    z = logits.double() / 2
    z = z - (top := z.amax(2))[..., None]
    for ours, right in zip(got, (top, z.logsumexp(2), (z * weights).sum(2)), strict=True):
        torch.testing.assert_close(ours, right.float(), rtol=1e-5, atol=1e-5)


def test_no_rows_give_no_results():
    options = {"scale": 1.0, "softcap": 0.0, "spread": False, "kernels": True}
    assert softmax_statistics(data(2, 0, 9), None, **options)[0].shape == (2, 0)
