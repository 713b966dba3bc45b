"""Without a GPU, a model of a CUDA graph stands in."""

import ctypes
import itertools

import torch

from distfuse.compile.runtime import cuda_graph, replay
from distfuse.compile.runtime.memory import whole_span
from tests.support import DEVICE


def capture_on_a_cpu(executable, inputs, sizes, pool):
    """As a CUDA graph does, it keeps the inputs' addresses, not the tensors, and always writes to the same outputs.

    In a pool, it spoils the outputs of all that were captured after it.
    """
    places = [(x.data_ptr(), whole_span(x).nbytes, x.dtype, x.shape, x.stride()) for x in inputs]
    with torch.random.fork_rng():
        outputs = executable.run(inputs, sizes)

    def at(address, nbytes, dtype, shape, strides):
        return torch.frombuffer((ctypes.c_char * nbytes).from_address(address), dtype=dtype).as_strided(shape, strides)

    sharing = vars(pool).setdefault("captured", []) if pool else []
    sharing.append(outputs)
    place = len(sharing)

    def launch():
        for later in itertools.chain(*sharing[place:]):
            whole_span(later.data).fill_(1)
        for output, result in zip(outputs, executable.run([at(*place) for place in places], sizes)):
            output.data.copy_(result)

    return launch, outputs


def allow_replays(patch):
    patch.setattr(replay, "_has_memory_to_spare", lambda _: True)
    if DEVICE == "cpu":
        patch.setattr(replay, "REPLAYED_EXECUTORS", ("reference",))
        patch.setattr(replay, "raw_stream", lambda _: 0)
        patch.setattr(cuda_graph, "_capture", capture_on_a_cpu)
