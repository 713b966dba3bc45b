"""accelerate takes a local rank for a GPU's index, which it is not where ranks share a GPU or each see their own."""

from unittest import mock

import accelerate
import torch
from accelerate.state import AcceleratorState, PartialState

from distfuse.mesh.world import ON_JOINING


def test_ddp_barriers_and_affinity_get_the_ranks_own_gpu(monkeypatch):
    for state in (PartialState, AcceleratorState):
        monkeypatch.setattr(state, "_shared_state", {})
    accelerator, gpu = accelerate.Accelerator(cpu=True), torch.device("cuda", 0)
    second = dict(distributed_type=accelerate.DistributedType.MULTI_GPU, num_processes=2, local_process_index=1)
    for state in (PartialState, AcceleratorState):
        state._shared_state.update(second, device=gpu)
    monkeypatch.setenv("LOCAL_RANK", "1")
    for listener in ON_JOINING:
        listener(2, gpu, True)

    with mock.patch("torch.nn.parallel.DistributedDataParallel") as ddp:
        accelerator.prepare_model(torch.nn.Linear(2, 2), device_placement=False)
    assert (ddp.call_args.kwargs["device_ids"], ddp.call_args.kwargs["output_device"]) == ([0], 0)
    with mock.patch("torch.distributed.barrier") as barrier:
        accelerator.wait_for_everyone()
    assert barrier.call_args.kwargs["device_ids"] == [0]
    with mock.patch("accelerate.utils.environment.override_numa_affinity") as bind:
        accelerate.state.set_numa_affinity(1)
    assert bind.call_args.kwargs["local_process_index"] == 0
    assert accelerator.local_process_index == 1 and not accelerator.is_local_main_process
