from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl

from distfuse.kernels import launch as module
from distfuse.kernels.launch import compile_for, launch
from distfuse.kernels.signature import int64x16

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")


@triton.jit
def scale_rows(x, bias, count: tl.int32, stride: int64x16, factor: tl.float64, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    row = x + tl.program_id(0) * stride + index
    values = tl.load(row, index < count) * factor
    if bias is not None:
        values += tl.load(bias + index, index < count)
    tl.store(row, values, index < count)


def ones(*shape):
    return torch.ones(shape, dtype=torch.float64, device=DEVICE)


@pytest.mark.parametrize("bias", [0, 1])
def test_a_kernel_runs_with_or_without_an_optional_tensor(bias):
    x = ones(3, 16)
    launch(scale_rows, 3, x, ones(16) if bias else None, 10, 16, 0.1, BLOCK=16)
    assert (x[:, :10] == 0.1 + bias).all() and (x[:, 10:] == 1).all()


def test_types_come_from_the_declaration_and_not_from_values():
    binary = compile_for(scale_rows, (ones(1), None, 16, 16, 1.0), {"BLOCK": 16}, arch=90, warps=4, stages=2)
    assert binary.types == ("*fp64", "i32", "i64:16", "fp64")


def test_a_broken_promise_of_alignment_is_refused():
    with pytest.raises(ValueError, match="x to start at a multiple of 16 bytes"):
        launch(scale_rows, 1, ones(17)[1:], None, 16, 16, 1.0, BLOCK=16)
    with pytest.raises(ValueError, match="stride to be a multiple of 16, not 8"):
        launch(scale_rows, 1, ones(16), None, 8, 8, 1.0, BLOCK=16)


def test_a_scalar_before_a_tensor_is_refused():
    @triton.jit
    def kernel(value: tl.int32, x):
        tl.store(x, value)

    with pytest.raises(TypeError, match="its tensors, then"):
        launch(kernel, 1, 1, ones(1))


def test_new_sizes_reuse_the_loaded_kernel(monkeypatch):
    class OnDevice(torch.Tensor):
        def get_device(self):
            return 0

    loads, calls = [], []
    monkeypatch.setattr(module, "_declarations", {})
    monkeypatch.setattr(module, "current_stream", lambda device: 77)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(module.driver, "load", lambda *key: loads.append(key) or (lambda *args: calls.append(args)))
    x = ones(16).as_subclass(OnDevice)
    for count, stride in [(1, 16), (16, 2**40)]:
        launch(scale_rows, 5, x, None, count, stride, 0.5, BLOCK=16)
        assert calls[-1] == (5, 77, x.data_ptr(), count, stride, 0.5)
    assert len(loads) == 1


@needs_gpu
def test_a_kernel_runs_from_a_new_thread_and_replays_in_a_graph():
    x = ones(2, 32)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(launch, scale_rows, 2, x, None, 32, 32, 2.0, BLOCK=32).result()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        launch(scale_rows, 2, x, None, 32, 32, 3.0, BLOCK=64)  # First loaded under capture.
    launch(scale_rows, 2, x, None, 32, 32, 5.0, BLOCK=64)
    graph.replay()
    graph.replay()
    assert (x == 2 * 5 * 3 * 3).all()
