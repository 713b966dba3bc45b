"""Trainer and Accelerator on a sharded model, against a plain loop in one process. Two axes need four ranks."""

import functools

import accelerate
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from torch.distributed.fsdp import fully_shard

import distfuse
from distfuse.hf.structure import axes_of
from distfuse.mesh.axes import sharing_a_batch
from distfuse.mesh.placement import whole
from tests.mesh.test_sharding import EXPERTS, base_model

pytestmark = pytest.mark.mpi

IDS = torch.randint(0, 97, (37, 8), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": row, "labels": row.masked_fill(torch.arange(8) < n % 6, -100)} for n, row in enumerate(IDS)]
MESHES = [dict(dp=-1), dict(fsdp=-1), dict(tp=-1), dict(fsdp=-1, tp=2)]
every_mesh = pytest.mark.parametrize("sizes", MESHES, ids="+".join)


@pytest.fixture(autouse=True)
def world():
    yield distfuse.init()
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


@pytest.fixture
def folder(tmp_path):
    paths = [tmp_path]
    dist.broadcast_object_list(paths)
    return paths[0]


@pytest.fixture
def lora_model(tiny_llama, world):
    def make(sizes=None, dropout=0.0, experts=False, **changes):
        lora = peft.LoraConfig(r=3, target_modules="all-linear", task_type="CAUSAL_LM", lora_dropout=dropout)
        base = base_model("qwen3_moe", **EXPERTS) if experts else tiny_llama(**changes)
        model = peft.get_peft_model(base, lora).to(world.device)
        return distfuse.shard(model, distfuse.device_mesh(**sizes)) if sizes else model

    return make


def batch(rows):
    return {name: tensor.to(distfuse.init().device) for name, tensor in torch.utils.data.default_collate(rows).items()}


def trained(model):
    return {name: whole(p).detach().cpu() for name, p in model.named_parameters() if p.requires_grad}


def trainer_of(model, folder, kind=transformers.Trainer):
    world = distfuse.init()
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=4,
        per_device_train_batch_size=4 * sharing_a_batch(axes_of(model) or {}) // world.size,
        per_device_eval_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=1e-2,
        lr_scheduler_type="constant",
        adam_epsilon=1e-5,
        max_grad_norm=0.3,
        train_sampling_strategy="sequential",
        save_steps=2,
        use_cpu=world.device.type == "cpu",
        disable_tqdm=True,
        report_to="none",
    )
    return kind(model, arguments, train_dataset=ROWS[:32])


def trained_alone(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-5, weight_decay=0)
    for start in range(0, 32, 8):
        model(**batch(ROWS[start : start + 8])).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
        optimizer.zero_grad()
    return model


@pytest.mark.skipif(not torch.cuda.is_available(), reason="only on a GPU is a local rank taken for a device")
def test_trainers_own_ddp_runs_on_ranks_that_share_a_gpu(lora_model, folder):
    trainer = trainer_of(distfuse.jit(lora_model(), strict=True), folder)
    trainer.train()
    assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    torch.testing.assert_close(trained(trainer.model), trained(trained_alone(lora_model())), rtol=0, atol=1e-4)


CHANGES = [*zip(MESHES, MESHES[1:] + MESHES[:1])]
CHANGES += [(dict(ep=-1), dict(cp=-1)), (dict(cp=-1), dict(fsdp=-1, ep=2))]


@pytest.mark.long(but=["dp-fsdp", "tp-fsdp+tp"])
@pytest.mark.parametrize(("first", "then"), CHANGES, ids="+".join)
def test_trainer_matches_one_process_and_resumes_on_another_mesh(lora_model, folder, first, then):
    lora_model = functools.partial(lora_model, experts="ep" in first | then)
    plain, trainer = trained_alone(lora_model()), trainer_of(lora_model(first), folder / "first")
    trainer.train()
    torch.testing.assert_close(trained(trainer.model), trained(plain), rtol=0, atol=1e-4)
    logits = torch.from_numpy(trainer.predict(ROWS[32:]).predictions)
    torch.testing.assert_close(logits, plain(**batch(ROWS[32:])).logits.cpu(), rtol=0, atol=2e-3)

    dist.barrier()
    resumed = trainer_of(lora_model(then), folder / "then")
    resumed.train(resume_from_checkpoint=str(folder / "first/checkpoint-2"))
    torch.testing.assert_close(trained(resumed.model), trained(plain), rtol=0, atol=1e-4)
    resumed.model.save_pretrained(folder / "adapter")
    dist.barrier()
    saved = load_file(folder / "adapter/adapter_model.safetensors")
    want = {name: tensor.cpu() for name, tensor in peft.get_peft_model_state_dict(plain).items()}
    torch.testing.assert_close(saved, want, rtol=0, atol=1e-4)


class ScalesItsOwnLoss(transformers.Trainer):
    """As trl's trainers do."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss = model(**inputs, num_items_in_batch=num_items_in_batch).loss
        return loss * (self.accelerator.num_processes // self.get_tp_size())


@pytest.mark.parametrize("axis", ["tp", pytest.param("cp", marks=pytest.mark.long)])
@pytest.mark.parametrize(
    ("kind", "averaged"), [(transformers.Trainer, True), (transformers.Trainer, False), (ScalesItsOwnLoss, True)]
)
def test_the_loss_of_a_shared_batch_has_the_scale_of_one_process(lora_model, folder, kind, averaged, axis):
    """Clipping and Adam would hide a wrong one."""
    trainer = trainer_of(lora_model({axis: -1}), folder, kind)
    trainer.args.max_steps, trainer.args.save_strategy = 1, "no"
    trainer.args.average_tokens_across_devices = averaged
    assert trainer.train().training_loss == pytest.approx(lora_model()(**batch(ROWS[:8])).loss.item(), rel=1e-4)
    assert trainer.get_total_train_batch_size(trainer.args) == 8


def test_a_file_that_cannot_be_written_raises_on_every_rank(lora_model, folder):
    (folder / "adapter_model.safetensors").mkdir(exist_ok=True)
    model = lora_model(dict(fsdp=-1))
    with pytest.raises(OSError, match="directory"):
        distfuse.save(model, folder)
    distfuse.save(model, folder / "elsewhere")
    assert load_file(folder / "elsewhere/adapter_model.safetensors")


@every_mesh
def test_accelerator_restores_a_saved_state(lora_model, folder, sizes):
    accelerator = accelerate.Accelerator()
    model = lora_model(sizes, tie_word_embeddings=True)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)
    model, optimizer = accelerator.prepare(model, optimizer)

    def step():
        accelerator.backward(model(**batch(ROWS[:2])).loss)
        optimizer.step()
        optimizer.zero_grad()
        return trained(model)

    step()
    accelerator.save_state(folder)
    dist.barrier()
    want = {name: tensor.clone() for name, tensor in step().items()}
    step()
    accelerator.load_state(folder)
    torch.testing.assert_close(step(), want)


@every_mesh
def test_a_shuffled_loader_and_its_metrics_hold_each_sample_once(lora_model, world, sizes):
    accelerator = accelerate.Accelerator()
    model = lora_model(sizes)
    torch.manual_seed(world.rank)
    _, loader = accelerator.prepare(model, torch.utils.data.DataLoader(range(11), batch_size=2, shuffle=True))
    tensors, objects, tp = [], [], sharing_a_batch(axes_of(model) or {})
    for numbers in loader:
        everyone = accelerate.utils.gather_object([numbers.tolist()])
        assert everyone[world.rank] == everyone[world.rank - world.rank % tp]
        tensors += accelerator.gather_for_metrics(numbers).tolist()
        objects += accelerator.gather_for_metrics(numbers.tolist())
    assert sorted(tensors) == sorted(objects) == list(range(11))


def test_data_that_was_split_before_tp_was_known_is_refused(lora_model):
    accelerator = accelerate.Accelerator()
    accelerator.prepare(torch.utils.data.DataLoader(range(8)))
    with pytest.raises(ValueError, match="Prepare the model before the data loaders"):
        accelerator.prepare(lora_model(dict(tp=-1)))


def test_the_parts_of_a_split_activation_get_the_masks_of_one_process(lora_model):
    losses = []
    for model in (lora_model(dropout=0.4), lora_model(dict(tp=-1), dropout=0.4)):
        with torch.no_grad():
            for name, parameter in model.named_parameters():
                if "lora_B" in name:
                    parameter.fill_(0.3)
        torch.manual_seed(1)
        losses.append(model.train()(**batch(ROWS[:4])).loss)
    torch.testing.assert_close(*losses)


@pytest.mark.parametrize("jit_first", [False, True])
@pytest.mark.long(but=["False"])
def test_logits_outlive_the_weights_that_the_users_fsdp_frees(lora_model, jit_first):
    want = lora_model()(**batch(ROWS[:2])).logits
    model = distfuse.jit(lora_model()) if jit_first else lora_model()
    for module in (*model.base_model.model.model.layers, model):
        fully_shard(module)
    model = model if jit_first else distfuse.jit(model)
    for _ in range(2):
        output = model(**batch(ROWS[:2]))
        output.loss.backward()
        torch.testing.assert_close(output.logits + 0, want, rtol=1e-4, atol=1e-4)
