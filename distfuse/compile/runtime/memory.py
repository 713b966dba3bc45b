"""Tensors as plans need them: aligned, in a given layout, side by side, or on the host."""

import contextlib
import functools
import math
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from distfuse.internals.allocator_api import grow_segments, on_out_of_memory
from distfuse.internals.torch_api import reinterpret, storage_owners

ALIGNMENT = 16  # Kernels load 128 bits at a time.

_shortages = [0]  # How often memory has run out.
_limits: dict[torch.device, int] = {}
_gaps: dict[torch.device, int] = {}
_moving = threading.RLock()
_donated: set[int] = set()  # Addresses. Not for each thread, as autograd has threads of its own.


def whole_span(tensor: Tensor) -> Tensor:
    """The memory from a tensor's first element to its last, as a vector."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride())) if tensor.numel() else 0
    return tensor.as_strided((span,), (1,))


def realign(tensor: Tensor) -> Tensor:
    """The same elements and strides, in fresh memory."""
    return whole_span(tensor).clone().as_strided(tensor.shape, tensor.stride())


def conform(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    """The tensor itself if it has these strides and is plain, aligned memory; otherwise a copy that does and is."""
    if type(tensor) is Tensor and not (tensor.data_ptr() % ALIGNMENT or tensor.is_conj() or tensor.is_neg()):
        found = tensor.stride()
        if found == strides:
            return tensor
        if all(size == 1 or a == b for size, a, b in zip(tensor.shape, found, strides)):
            return tensor.as_strided(tensor.shape, strides)
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


@contextlib.contextmanager
def donated(tensors: Sequence[Tensor]) -> Iterator[None]:
    """A plan that runs meanwhile may write a result over one of these, which nothing else may read afterwards."""
    addresses = {x.data_ptr() for x in tensors}
    _donated.update(addresses)
    try:
        yield
    finally:
        _donated.difference_update(addresses)


def is_donated(tensor: Tensor) -> bool:
    return bool(_donated) and tensor.data_ptr() in _donated


def send_to_host(tensor: Tensor) -> Callable[[], Tensor]:
    """Starts a copy. The result waits for that alone, and not for work that the GPU is given meanwhile."""
    copy = tensor.to("cpu", non_blocking=True, copy=True)
    arrived = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def wait() -> Tensor:
        if arrived:
            arrived.synchronize()
        return copy

    return wait


def check_shape(result: Tensor, traced: tuple[int, ...], op: object) -> None:
    """A kernel would read a result of another shape wrongly, or beyond its end."""
    if result.shape != traced:
        raise RuntimeError(
            f"{getattr(op, 'function', op)} gave a result of shape {tuple(result.shape)}, but {traced} when it was "
            "traced: correct its fake implementation, or call it under torch.compiler.disable"
        )


class SizeClassAllocator:
    """Allocates buffers whose sizes vary, so that the allocator gets the same few requests at every step.

    Otherwise short batches cut up the blocks that long ones need, and it reserves about 40% more than is ever in use.
    Running out of memory, anywhere, resets the requests: a smaller batch must not ask for what the failed one did.
    """

    def __init__(self, empty: Callable[..., Tensor]) -> None:
        self._empty = empty
        self._largest: dict[int, int] = {}
        self._shortages = _shortages[0]
        if torch.cuda.is_initialized():
            on_out_of_memory(note_shortage)

    def __call__(self, site: int, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
        if _limits:  # Memory then comes in segments that grow, which no order of requests cuts up.
            return self._empty(tuple(shape), tuple(strides), dtype)
        if self._shortages != _shortages[0]:
            self._shortages, self._largest = _shortages[0], {}
            release_cached_blocks()  # Smaller requests would cut them up.
        needed, largest = math.prod(shape), self._largest.get(site, 0)
        if not 0.7 * largest <= needed <= largest:
            step = 1 << max(needed.bit_length() - 4, 0)  # Eight sizes for each power of two.
            outgrown, largest = 0 < largest < needed, -(-needed // step) * step
            self._largest[site] = max(largest, self._largest.get(site, 0))
            if outgrown:
                release_cached_blocks()  # The cached blocks are now all a little too small.
        try:
            memory = self._empty((largest,), (1,), dtype)
        except torch.OutOfMemoryError:
            note_shortage()
            memory = self._empty((needed,), (1,), dtype)
        return reinterpret(memory, shape, strides, 0)


def limit_memory(device: torch.device, size: int) -> None:
    """From now on, torch's allocator frees what it has cached, or fails, before it would reserve more on this GPU."""
    if device.type == "cuda" and _limits.get(device) != size:
        _limits[device] = size
        grow_segments()
        release_cached_blocks()
        _gaps[device] = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(size / total, 1.0), device)


def gaps_at_the_limit(device: torch.device) -> int:
    """The bytes that lay unused between tensors when memory was limited. Those segments neither grow nor shrink."""
    return _gaps.get(device, 0)


def release_cached_blocks() -> None:
    if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
        torch.cuda.empty_cache()


def note_shortage(*_details: int) -> None:
    _shortages[0] += 1


def can_be_moved(weight: Tensor) -> bool:
    """Whether no other tensor or process would be left behind in the weight's old memory."""
    if weight.is_cpu and weight.is_shared():  # Every tensor on a GPU calls itself shared.
        return False
    return weight.is_contiguous() and weight.untyped_storage().nbytes() == weight.nbytes and storage_owners(weight) == 1


def pack(*weights: Tensor) -> Tensor:
    """The weights, one below the other. The first call moves them there; later ones only look."""
    if (whole := _packed(weights)) is not None:
        return whole
    with _moving:
        return _move_together(weights) if (whole := _packed(weights)) is None else whole


def _room_for(weights: Sequence[Tensor]) -> Tensor:
    """A pack must not pin a much larger segment that activations are in. The allocator keeps each stream's apart."""
    release_cached_blocks()  # Where the last pack's weights were.
    allocate = functools.partial(weights[0].new_empty, sum(map(len, weights)), *weights[0].shape[1:])
    room = allocate()
    start, most = room.data_ptr(), 2 * room.nbytes
    if any(0 <= start - x["address"] < x["total_size"] <= most for x in torch.cuda.memory_snapshot()):
        return room
    del room
    release_cached_blocks()
    with torch.cuda.stream(_stream_for_packs(weights[0].device)):
        return allocate()


@functools.cache
def _stream_for_packs(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _move_together(weights: tuple[Tensor, ...]) -> Tensor:
    movable = all(map(can_be_moved, weights)) and len({weight.data_ptr() for weight in weights}) == len(weights)
    with torch.inference_mode(False), torch.no_grad():
        is_large = movable and weights[0].is_cuda and sum(weight.nbytes for weight in weights) >= 2**23
        room = _room_for(weights) if is_large and not torch.cuda.is_current_stream_capturing() else None
        whole = torch.cat(weights, out=room)
        if not movable:
            for weight in weights:  # `share_memory` takes a storage out of its pack, which it must not keep alive.
                if weight.is_cpu and weight.is_shared():
                    vars(weight.untyped_storage()).pop("distfuse_pack", None)
            warnings.warn(
                "distfuse copies weights at every step to multiply by them at once, since other tensors or processes "
                "share their memory: drop those, an old state_dict for example, or call share_memory() before jit",
                stacklevel=1,
            )
            return whole
        if whole.is_cuda and torch.cuda.is_current_stream_capturing():  # No kernel runs now, so `whole` is not filled.
            return whole
        start = 0
        for weight in weights:
            # A storage object for each weight, over the same memory: savers then see no sharing, and copy no more.
            storage = whole.untyped_storage()[start : start + weight.nbytes]
            storage.distfuse_pack = whole
            weight.data = whole.new_empty(0).set_(storage, 0, weight.shape, weight.stride())
            start += weight.nbytes
    if whole.nbytes >= 2**25:
        release_cached_blocks()  # The freed pieces are too small for the next pack, and would add up to a second copy.
    return whole


def _packed(weights: Sequence[Tensor]) -> Tensor | None:
    if (whole := getattr(weights[0].untyped_storage(), "distfuse_pack", None)) is None:
        return None
    address = start = whole.data_ptr()
    for weight in weights:
        if weight.data_ptr() != address:
            return None
        address += weight.nbytes
    return whole if address - start == whole.nbytes and whole.dtype == weights[0].dtype else None
