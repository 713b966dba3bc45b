"""transformers' language models, shrunk, against eager PyTorch: `python -m tests.trust.architectures -h`."""

import argparse
import copy
import functools
import random
import re
import sys

import peft
import torch
import transformers
from transformers.models.auto import modeling_auto

import distfuse
from tests.support import DEVICE, VOCABULARY, distance, tokens
from tests.trust import hunting

KINDS = {
    "causal": (transformers.AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "masked": (transformers.AutoModelForMaskedLM, modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    "seq2seq": (transformers.AutoModelForSeq2SeqLM, modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
}
MOST_PARAMETERS = 5_000_000
LAYERS = 3
# The first pattern that matches the whole name of a number in a configuration replaces it.
SMALL = {
    r".*vocab_size.*": VOCABULARY,
    r".*token_(id|index)": 1,
    r"(num_|n_)?(hidden_|encoder_|decoder_)?layers?": LAYERS,
    r"num_(key_value|kv)_heads": 2,
    r"(num_|n_)?(encoder_|decoder_)?(attention_)?heads?": 4,
    r"(attention_|v_|qk_nope_|qk_rope_|linear_key_|linear_value_)?head_dim|d_kv|kv_channels": 16,
    r"hidden_size|d_model|n_embd|dim|emb_dim|embedding_size|word_embed_proj_dim": 64,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size).*|d_ff|dff|n_inner|hidden_dim": 96,
    r"num_experts_per_tok(en)?|top_k_experts|moe_topk|moe_k": 2,
    r"(num_|n_|moe_num_)(local_|routed_)?experts": 4,
    r"qk_head_dim|mamba_d_head|mamba_head_dim": 32,
    r"mamba_n_heads|mamba_num_heads": 4,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r".*_lora_rank": 32,
    r"rotary_dim|sliding_window|chunk_size|mamba_chunk_size": 8,
    r".*(drop|jitter).*": 0.0,
}


def _shrunk(settings):
    def small(name, value):
        if isinstance(value, dict):
            return _shrunk(value)
        if isinstance(value, list) and len(value) == settings.get("num_hidden_layers"):
            kinds = {repr(x): x for x in value}.values()
            return [small(name.removesuffix("_per_layer"), x) for x in [*kinds, *value][:LAYERS]]
        if name == "num_key_value_heads" and "kv_lora_rank" in settings:
            return 4  # Latent attention has no groups.
        if value is None and name in ("head_dim", "num_key_value_heads", "vocab_size"):
            value = 0
        if type(value) not in (int, float):
            return value
        return next((type(value)(new) for pattern, new in SMALL.items() if re.fullmatch(pattern, name)), value)

    return {name: small(str(name), value) for name, value in settings.items() if name != "per_layer_config"}


def build(kind, name, lora):
    default = transformers.AutoConfig.for_model(name)
    config = type(default).from_dict({"decoder_start_token_id": 1} | _shrunk(default.to_dict()))
    with torch.device("meta"):
        if KINDS[kind][0].from_config(config).num_parameters() > MOST_PARAMETERS:
            raise ValueError("it has sizes that were not shrunk")
    torch.manual_seed(0)
    model = KINDS[kind][0].from_config(config, dtype=torch.float32)
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    return model.to(DEVICE).train()


def _steps(model):
    """The second step takes the blocks' shortcuts, and the third compiles for lengths that vary."""
    results = []
    for seed, length in enumerate([12, 12, 17, 9]):
        torch.manual_seed(seed)
        model.zero_grad()
        loss = model(**tokens(2, length, seed, padded=True)).loss
        loss.backward()
        results.append((loss.detach(), {n: p.grad for n, p in model.named_parameters() if p.grad is not None}))
    return results


def check(kind, name, lora):
    try:
        eager = build(kind, name, lora)
        model, want = copy.deepcopy(eager), _steps(eager)
        assert all(loss.isfinite() and all(x.isfinite().all() for x in grads.values()) for loss, grads in want)
    except Exception:
        return "not trained by eager"
    for step, ((loss, got), (wanted_loss, wanted)) in enumerate(zip(_steps(distfuse.jit(model)), want)):
        torch.testing.assert_close(loss, wanted_loss, rtol=1e-4, atol=1e-4)
        assert got.keys() == wanted.keys(), f"step {step}: only one side has gradients for {got.keys() ^ wanted.keys()}"
        off = distance(*(torch.cat([x.flatten() for x in side.values()]) for side in (got, wanted)))
        assert off < 1e-3, f"step {step}: the gradients are off by {off:.2%}"
    explanation = distfuse.explain(model)
    outside = [*(f"{x.name}: {x.reason}" for x in explanation.fallbacks), *explanation.graph_breaks]
    print(
        f"{kind} {name}: {explanation.compilations} graphs", *(text[:300] for text in outside), sep="\n  ", flush=True
    )
    assert not any("stage '" in text and "stage 'traced'" not in text for text in outside), outside
    return "agreed, in parts" if outside else "agreed, whole"


def items_of(lora, case):
    transformers.logging.set_verbosity_error()
    yield f"{'adapted' if lora else 'full'}-models {' '.join(case)}", "", functools.partial(check, *case, lora)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="model types; all by default")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--full", action="store_true", help="train all weights, not adapters")
    hunting.add_options(parser)
    options = parser.parse_args()
    cases = [(kind, name) for kind in options.kinds for name in KINDS[kind][1] if name in (options.names or [name])]
    random.Random(options.seed).shuffle(cases)
    return bool(hunting.hunt(cases, functools.partial(items_of, not options.full), options)[hunting.FAILED])


if __name__ == "__main__":
    sys.exit(main())
