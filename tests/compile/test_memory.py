"""Buffers of varying size make few distinct requests, and are never too small."""

import torch

from distfuse.compile.runtime.memory import SizeClassAllocator, note_shortage


def test_nearby_sizes_reuse_the_largest_request_and_much_smaller_ones_do_not():
    empty_rounded = SizeClassAllocator(lambda shape, _strides, dtype: torch.empty(shape, dtype=dtype))
    buffers = [empty_rounded(0, (rows, 8), (8, 1), torch.uint8) for rows in (600, 750, 700, 590, 768, 100, 730)]
    assert [buffer.untyped_storage().nbytes() // 8 for buffer in buffers] == [640, 768, 768, 768, 768, 104, 768]
    assert buffers[2].shape == (700, 8)


def test_after_memory_ran_out_anywhere_a_slightly_smaller_batch_asks_for_less():
    empty_rounded = SizeClassAllocator(lambda shape, _strides, dtype: torch.empty(shape, dtype=dtype))
    empty_rounded(0, (1024,), (1,), torch.uint8)
    note_shortage()
    assert empty_rounded(0, (768,), (1,), torch.uint8).untyped_storage().nbytes() == 768


def test_a_buffer_that_fits_only_without_its_spare_room_is_allocated():
    def empty(shape, _strides, dtype):
        if shape[0] > 610:
            raise torch.OutOfMemoryError
        return torch.empty(shape, dtype=dtype)

    assert SizeClassAllocator(empty)(0, (600,), (1,), torch.uint8).untyped_storage().nbytes() == 600
