"""Attention summarises a mask once for all layers, and never goes on with the summary of an earlier one."""

import pytest
import torch
import torch.nn.functional as F

import distfuse
from distfuse.kernels import masks
from tests.support import DEVICE, data


def attend(x, mask):
    return F.scaled_dot_product_attention(x, x, x, attn_mask=mask[..., : x.shape[2]])


def causal_mask():
    return torch.ones(70, 80, dtype=torch.bool, device=DEVICE).tril().expand(2, 1, 70, 80)


@pytest.mark.parametrize("written", [lambda mask: mask, lambda mask: mask.data], ids=["counted", "uncounted"])
def test_a_write_to_a_mask_that_the_graph_slices_is_seen(executor, written):
    compiled, x, mask = distfuse.jit(attend, strict=True), data(2, 2, 70, 16), causal_mask()
    for _ in range(2):
        torch.testing.assert_close(compiled(x, mask), attend(x, mask), rtol=1e-4, atol=1e-4)
        written(mask)[0].fill_(True)


class Layer(torch.nn.Linear):
    def forward(self, x, mask):
        return attend(super().forward(x), mask)


def test_layers_that_slice_one_mask_share_its_summary_until_it_is_written(kernels, monkeypatch):
    made, original = [], masks._Forms
    monkeypatch.setattr(masks, "_Forms", lambda base: made.append(base) or original(base))
    compiled, x, mask = distfuse.jit(Layer.forward, strict=True), data(2, 2, 70, 16), causal_mask()
    layers = [Layer(16, 16, device=DEVICE) for _ in range(3)]
    for layer in layers[:2]:
        compiled(layer, x, mask)
    assert len(made) == 1
    mask[0].fill_(True)
    torch.testing.assert_close(compiled(layers[2], x, mask), layers[2](x, mask), rtol=1e-4, atol=1e-4)
