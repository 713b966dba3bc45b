"""Buffers of varying size make few distinct requests, and are never too small."""

import torch

from distfuse.compile.runtime.memory import Roomy


def test_nearby_sizes_reuse_the_largest_request_and_much_smaller_ones_do_not():
    roomy = Roomy(lambda shape, _strides, dtype: torch.empty(shape, dtype=dtype))
    buffers = [roomy(0, (rows, 8), (8, 1), torch.uint8) for rows in (600, 750, 700, 590, 768, 100, 730)]
    assert [buffer.untyped_storage().nbytes() // 8 for buffer in buffers] == [640, 768, 768, 768, 768, 104, 768]
    assert buffers[2].shape == (700, 8)
