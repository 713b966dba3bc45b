"""Keeping copies equal: their first values, their gradients, and the random numbers and batches of cp and tp."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from distfuse.internals import distributed_api as api

BUCKET_BYTES = 32 << 20


def copy_from_first(tensor: Tensor, groups: Iterable[dist.ProcessGroup]) -> Tensor:
    """The value on the mesh's first rank, given one group for each axis."""
    tensor = tensor.detach().contiguous()
    for group in groups:
        dist.broadcast(tensor.reshape(-1).view(torch.uint8), group=group, group_src=0)
    return tensor


def share_random_state(group: dist.ProcessGroup, device: torch.device) -> None:
    """Dropout on an activation that all ranks hold must drop the same elements on each."""
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    generator.set_state(copy_from_first(generator.get_state().to(device), [group]).cpu())


def require_same_inputs(inputs: Any, group: dist.ProcessGroup, device: torch.device) -> None:
    sums = [t.detach().to(device, torch.float64).flatten() for t in api.tensors_in(inputs) if not t.is_complex()]
    mine = sum((t.nan_to_num(0, 0, 0).cumsum(0).sum() for t in sums), torch.zeros((), dtype=torch.float64).to(device))
    everyone = api.all_gather(mine, group.size(), group.group_name)
    if not torch.allclose(everyone, everyone[0], rtol=1e-9, atol=1e-6):
        raise ValueError(
            f"Ranks {dist.get_process_group_ranks(group)} share a batch (cp, tp), but got different inputs. "
            "Give them the same batch: split the data by the dp, fsdp and ep axes only."
        )


@dataclass
class _Bucket:
    parameters: list[nn.Parameter]
    awaited: set[int]
    flat: Tensor | None = None
    work: Any = None
    stale: bool = False


class GradientAverage:
    """Averages gradients over a group, in buckets that start during backward and are awaited at its end.

    It averages all that has accumulated. What was averaged before is equal on all ranks, and so stays as it is.
    Unless it `overlaps`, buckets start at the end too: FSDP delivers gradients on a stream of its own.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], group: dist.ProcessGroup, overlaps: bool = True) -> None:
        self.parameters, self.group, self.overlaps = parameters, group, overlaps
        self.enabled, self.queued = True, False
        self.hooked: set[int] = set()
        self.buckets: list[_Bucket] = []
        self.bucket_of: dict[int, _Bucket] = {}
        self.started = 0
        self.prepare()

    def prepare(self) -> None:
        """Before a forward: which parameters train can change, and a backward that raised leaves its state behind."""
        self.buckets, self.bucket_of, self.started, self.queued = [], {}, 0, False
        room, dtype = 0, None
        for parameter in reversed(self.parameters):  # Backward reaches the last ones first.
            if not parameter.requires_grad:
                continue
            if id(parameter) not in self.hooked:
                self.hooked.add(id(parameter))
                parameter.register_post_accumulate_grad_hook(self._arrived)
            if room <= 0 or parameter.dtype != dtype:
                self.buckets.append(_Bucket([], set()))
                room, dtype = BUCKET_BYTES, parameter.dtype
            room -= api.local_tensor(parameter).nbytes
            self.buckets[-1].parameters.append(parameter)
            self.buckets[-1].awaited.add(id(parameter))
            self.bucket_of[id(parameter)] = self.buckets[-1]

    def begin(self, gradient: Tensor | None = None) -> None:
        """Best called from the model's output: reentrant checkpoints run backward passes of their own."""
        if self.enabled and not self.queued:
            self.queued = True
            api.after_backward(self._finish)

    def _arrived(self, parameter: Tensor) -> None:
        if not self.enabled or (bucket := self.bucket_of.get(id(parameter))) is None:
            return
        self.begin()
        bucket.awaited.discard(id(parameter))
        bucket.stale = bucket.work is not None
        # Always in order, as ranks may use different parameters.
        while self.overlaps and self.started < len(self.buckets) and not self.buckets[self.started].awaited:
            self._start(self.buckets[self.started])
            self.started += 1

    @torch.no_grad()
    def _start(self, bucket: _Bucket) -> None:
        parts = [
            torch.zeros_like(api.local_tensor(p)) if p.grad is None else api.local_tensor(p.grad)
            for p in bucket.parameters
        ]
        used = parts[0].new_ones(len(parts))
        for index, parameter in enumerate(bucket.parameters):
            if parameter.grad is None:
                used[index] = 0
        bucket.flat = torch.cat([*(part.flatten() for part in parts), used]).div_(self.group.size())
        bucket.work = dist.all_reduce(bucket.flat, group=self.group, async_op=True)

    @torch.no_grad()
    def _finish(self) -> None:
        for bucket in self.buckets[self.started :] + [bucket for bucket in self.buckets if bucket.stale]:
            self._start(bucket)
        for bucket in self.buckets:
            assert bucket.flat is not None
            bucket.work.wait()
            shapes = [api.local_tensor(parameter).shape for parameter in bucket.parameters]
            *parts, used = bucket.flat.split([*(shape.numel() for shape in shapes), len(shapes)])
            for index, (parameter, part, shape) in enumerate(zip(bucket.parameters, parts, shapes)):
                # A parameter that no rank used keeps no gradient, so that the optimizer leaves it alone.
                if parameter.grad is not None or used[index]:
                    plain = api.local_tensor(parameter) is parameter
                    parameter.grad = part.view(shape) if plain else api.placed_like(part.view(shape), parameter)
        self.prepare()
