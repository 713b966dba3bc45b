"""4-bit weights on a mesh, against bitsandbytes in one process."""

import peft
import pytest
import torch
import torch.distributed as dist
import transformers

import distfuse
from distfuse.internals.distributed_api import local_tensor
from tests.mesh.test_sharding import assert_close, base_model, batch, gradients, mesh_of, with_lora

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("bitsandbytes")]

LORA = dict(target_modules=["q_proj", "down_proj"])


def nf4(doubly=True):
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=doubly
    )


@pytest.fixture
def load(folder, world):
    """A row of down_proj has 6 blocks, so rows, and tp's halves of them, end in the midst of 256 scales."""
    if world.rank == 0:
        base_model(hidden_size=128, intermediate_size=384, attention_bias=True).save_pretrained(folder)
    dist.barrier()

    def load(config=None, **lora):
        options = dict(quantization_config=config, device_map=world.device) if config else {}
        base = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
        torch.manual_seed(0)
        return with_lora(base, init_lora_weights=False, **LORA | lora).train()

    return load


def assert_trains_alike(alone, model, mesh):
    alone(**batch(0)).loss.backward()
    model(**batch(0, mesh)).loss.backward()
    assert_close(gradients(model), gradients(alone))


@pytest.mark.long(but=["fsdp-True"])
@pytest.mark.parametrize("doubly", [True, False])
@pytest.mark.parametrize("sizes", [dict(fsdp=-1), dict(fsdp=-1, tp=2)], ids="+".join)
def test_a_model_that_is_quantized_already_is_split_as_it_is(load, folder, sizes, doubly):
    mesh, alone = mesh_of(sizes), load(nf4(doubly))
    model = distfuse.shard(load(nf4(doubly)), mesh)
    assert_trains_alike(alone, model, mesh)
    layer = model.base_model.model.model.layers[0].mlp.up_proj
    assert 8 * sum(local_tensor(x).nbytes for x in layer.parameters()) * mesh.size() < 4.9 * 128 * 384
    distfuse.save(model, folder / "adapter")
    assert_close(peft.load_peft_weights(str(folder / "adapter"), "cpu"), peft.get_peft_model_state_dict(alone.cpu()))


@pytest.mark.long(but=["dp+tp-False"])
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("sizes", [dict(fsdp=-1), dict(dp=-1, tp=2)], ids="+".join)
def test_weights_are_quantized_as_they_are_read(load, folder, sizes, compiled):
    mesh, alone = mesh_of(sizes), load(nf4())
    with torch.device("meta"):
        base = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
        model = with_lora(base, **LORA).train()
    distfuse.shard(model, mesh, weights=folder, quantization_config=nf4())
    peft.set_peft_model_state_dict(model, peft.get_peft_model_state_dict(alone))
    assert_trains_alike(alone, distfuse.jit(model, strict=True) if compiled else model, mesh)
    if compiled:
        explained = distfuse.explain(model)
        stages = next(graph.stages for graph in explained.graphs if "Layer" in graph.region)
        assert not explained.fallbacks and "bitsandbytes" not in stages["forward launcher"]
        assert stages["backward"].count("= gather(") == 14  # Neither a weight nor its scales are saved.


@pytest.mark.long
def test_what_cannot_be_split_is_refused_before_the_model_changes(load, world):
    narrow = with_lora(base_model(hidden_size=64, intermediate_size=64))
    with pytest.raises(ValueError, match="would cut the blocks of 64"):
        distfuse.shard(narrow, mesh_of(dict(tp=-1)), quantization_config=nf4())
    assert not any(x.is_meta for x in narrow.parameters())
    with pytest.raises(ValueError, match="llm_int8_skip_modules"):
        distfuse.shard(with_lora(base_model()), mesh_of(dict(fsdp=-1)), quantization_config=nf4())
    with pytest.raises(ValueError, match="plain LoRA"):
        distfuse.shard(load(use_dora=True), mesh_of(dict(fsdp=-1)), quantization_config=nf4())
    model = distfuse.shard(load(), mesh_of(dict(fsdp=-1)), quantization_config=nf4())
    assert_trains_alike(load(nf4()), model, mesh_of(dict(fsdp=-1)))
    with pytest.raises(RuntimeError, match="cannot be merged"):
        model.merge_adapter()


@pytest.mark.long
@pytest.mark.parametrize("sizes", [dict(fsdp=-1), dict(cp=-1)], ids="+".join)
def test_trainer_takes_a_model_from_four_bit_files(load, folder, sizes, world):
    quantized = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=nf4(), device_map="cpu")
    quantized.save_pretrained(own := folder / "stored")  # Only rank 0 writes.
    dist.barrier()
    with torch.device("meta"):
        empty = with_lora(base_model(hidden_size=128, intermediate_size=384, attention_bias=True))
    with pytest.raises(ValueError, match="stored in 4 bits"):
        distfuse.shard(empty, mesh_of(sizes), weights=own)
    base = transformers.AutoModelForCausalLM.from_pretrained(own, device_map="cpu")
    torch.manual_seed(0)
    model = distfuse.jit(distfuse.shard(with_lora(base, init_lora_weights=False, **LORA), mesh_of(sizes)), strict=True)
    options = dict(max_steps=1, use_cpu=world.device.type == "cpu", disable_tqdm=True, report_to="none")
    rows = [{name: x[0].cpu() for name, x in batch(0).items()}] * 16
    trainer = transformers.Trainer(model, transformers.TrainingArguments(folder / "run", **options), train_dataset=rows)
    want = load(nf4())(**{name: x[:1] for name, x in batch(0).items()}).loss
    assert trainer.train().training_loss == pytest.approx(want.item(), rel=1e-3)
    dist.barrier()
    assert (folder / "run/checkpoint-1/adapter_model.safetensors").is_file()
