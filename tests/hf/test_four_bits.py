"""bitsandbytes' 4-bit weights, as an op of the compiler."""

import peft
import pytest
import torch
import transformers

import distfuse
from distfuse.capture.guard import ModuleGuard
from tests.support import DEVICE, data, distance, llama, tokens, train_step

pytestmark = pytest.mark.usefixtures("bitsandbytes")


@pytest.mark.long(but=["*-nf4-True-bfloat16", "*-fp4-False-float32"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("double", [True, False])
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_dequantizing_gives_bitsandbytes_numbers_exactly(executor, kind, double, dtype):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    codes, state = quantize_4bit(
        data(96, 192, dtype=getattr(torch, dtype)), compress_statistics=double, quant_type=kind
    )
    compiled = distfuse.jit(lambda: dequantize_4bit(codes, state), strict=True)
    torch.testing.assert_close(compiled(), dequantize_4bit(codes, state), rtol=0, atol=0)
    assert "bitsandbytes" not in distfuse.explain(compiled).graphs[0].stages["forward launcher"]
    assert distfuse.explain(compiled).fusions and not distfuse.explain(compiled).fallbacks


@pytest.mark.long(but=["*-storage"])
@pytest.mark.parametrize(
    ("shape", "options"),
    [((64, 128), {"quant_storage": torch.bfloat16}), ((37, 50), {}), ((7, 33), {}), ((64, 96), {"blocksize": 256})],
    ids=["storage", "partial block", "odd", "blocks across rows"],
)
def test_other_layouts_are_dequantized_exactly(executor, shape, options):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    codes, state = quantize_4bit(data(*shape).bfloat16(), compress_statistics=True, quant_type="nf4", **options)
    compiled = distfuse.jit(lambda: dequantize_4bit(codes, state), strict=True)
    torch.testing.assert_close(compiled(), dequantize_4bit(codes, state), rtol=0, atol=0)


@pytest.fixture
def qlora(tmp_path):
    def load(dtype=torch.float32, width=64, prepared=False, dora=False, **options):
        sizes = {"hidden_size": width, "intermediate_size": 2 * width, "initializer_range": 0.8 / width**0.5 / 2}
        llama(dtype, layers=2, lora=False, sizes=sizes | {"attention_bias": True}).save_pretrained(tmp_path)
        options = {"bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": dtype} | options
        how = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **options)
        base = transformers.LlamaForCausalLM.from_pretrained(tmp_path, quantization_config=how, device_map=DEVICE)
        if prepared:
            peft.prepare_model_for_kbit_training(base, use_gradient_checkpointing=False)
        torch.manual_seed(0)
        model = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear", use_dora=dora))
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(weight, std=0.05)
        return model.train()

    return load


def block_of(model):
    return [graph for graph in distfuse.explain(model).graphs if "Layer" in graph.region][-1].stages


def test_four_bit_linears_are_merged_and_their_weights_never_saved(qlora):
    model, eager, batch = distfuse.jit(qlora(torch.bfloat16, 256)), qlora(torch.bfloat16, 256), tokens(2, 40)
    assert distance(train_step(model, batch, torch.bfloat16)[1], train_step(eager, batch, torch.bfloat16)[1]) < 0.03
    stages = block_of(model)
    assert [stages[name].count("= matmul(") for name in ("forward", "backward")] == [4, 4]
    assert stages["backward"].count("= gather(") == 14  # The scales and the weight of each linear.
    assert not distfuse.explain(model).fallbacks


@pytest.mark.long(but=["biases in float32"])
@pytest.mark.parametrize(
    "options",
    [{"prepared": True}, {"bnb_4bit_compute_dtype": torch.float32}, {"dora": True, "width": 256}],
    ids=["biases in float32", "computing in float32", "dora"],
)
def test_the_usual_recipes_compile_and_follow_autocast(qlora, options):
    model, eager = distfuse.jit(qlora(torch.bfloat16, **options), strict=True), qlora(torch.bfloat16, **options)
    got, want = (train_step(each, tokens(2, 40), torch.bfloat16) for each in (model, eager))
    assert distance(got[0], want[0]) < 0.01 and distance(got[1], want[1]) < 0.03
    products = [line for line in block_of(model)["forward"].splitlines() if "= matmul(" in line]
    assert products and all("# bfloat16[" in line for line in products)


@pytest.mark.long
def test_torch_compile_still_traces_bitsandbytes_own_forward(qlora, monkeypatch):
    distfuse.jit(qlora())
    layer = qlora().get_base_model().model.layers[0].mlp.up_proj.base_layer
    monkeypatch.setattr("distfuse.hf.four_bits.autocast_dtype", lambda _x: torch.bfloat16)
    x = data(8, 64)
    compiled = torch.compile(lambda x: layer(x), backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), layer(x), rtol=0, atol=0)


@pytest.mark.long
@pytest.mark.parametrize("how", ["checkpointed", "budget", "storage", "verified"])
def test_four_bit_blocks_are_packed(qlora, how, monkeypatch):
    options = {"bnb_4bit_quant_storage": torch.float32} if how == "storage" else {}
    model = distfuse.jit(qlora(**options), strict=True, memory="4GiB" if how == "budget" else None)
    if how == "checkpointed":
        model.gradient_checkpointing_enable()
    monkeypatch.setenv("DISTFUSE_VERIFY", str(int(how == "verified")))
    batch = tokens(3, 90, padded=True)
    batch["attention_mask"][1:, 30:], batch["labels"][1:, 30:] = 0, -100
    assert distance(train_step(model, batch)[1], train_step(qlora(**options), batch)[1]) < 1e-3
    assert distfuse.explain(model).tokens_computed == 160


@pytest.mark.long
def test_fp8_is_made_straight_from_four_bits(qlora):
    model, eager = distfuse.jit(qlora(torch.bfloat16, 256), strict=True, precision="fp8"), qlora(torch.bfloat16, 256)
    got, want = (train_step(each, tokens(2, 40), torch.bfloat16) for each in (model, eager))
    assert distance(got[0], want[0]) < 0.01 and 0.02 < distance(got[1], want[1]) < 0.2
    for launcher in (block_of(model)[f"{name} launcher"] for name in ("forward", "backward")):
        assert launcher.count("fp8_matmul(") == 4
        assert not any("(512, 256)" in line and "bfloat16" in line for line in launcher.splitlines())


def test_one_guard_covers_four_bit_blocks_and_sees_their_scales(qlora):
    blocks = qlora().get_base_model().model.layers
    guard, state = ModuleGuard(blocks), blocks[1].mlp.up_proj.weight.quant_state
    assert len(set(guard.opaque)) == 1 and id(state.absmax) in guard.tensors and guard.holds()
    state.absmax = state.absmax.clone()
    assert not guard.holds()
