"""Without a GPU, a model of a CUDA graph stands in."""

import ctypes

import torch

from distfuse.compile.runtime import replay
from distfuse.compile.runtime.memory import whole_span
from tests.support import DEVICE


def capture_on_a_cpu(executable, inputs, sizes):
    """As a CUDA graph does, it keeps the inputs' addresses, not the tensors, and always writes to the same outputs."""
    places = [(x.data_ptr(), whole_span(x).nbytes, x.dtype, x.shape, x.stride()) for x in inputs]
    with torch.random.fork_rng():
        outputs = executable.run(inputs, sizes)

    def at(address, nbytes, dtype, shape, strides):
        return torch.frombuffer((ctypes.c_char * nbytes).from_address(address), dtype=dtype).as_strided(shape, strides)

    def launch():
        for output, result in zip(outputs, executable.run([at(*place) for place in places], sizes)):
            output.data.copy_(result)

    return launch, outputs


def allow_replays(patch):
    if DEVICE == "cpu":
        patch.setattr(replay, "REPLAYED_EXECUTORS", ("reference",))
        patch.setattr(replay, "raw_stream", lambda _: 0)
        patch.setattr(replay, "_has_memory_to_spare", lambda _: True)
        patch.setattr(replay, "_capture", capture_on_a_cpu)
