"""Comparing compiled functions and small models with eager PyTorch."""

import re
import sys

import torch
from torch.utils._pytree import tree_leaves

import distfuse

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCE = {torch.float64: 1e-10, torch.float32: 5e-5, torch.float16: 5e-3, torch.bfloat16: 3e-2}
VOCABULARY = 131
WATCHERS_MISS_WRITES = sys.version_info[:3] == (3, 13, 0)
# For tests of when and what is captured. With adapters on all seven linears, tracing a block takes twice as long.
FEW_ADAPTERS = {"target_modules": ["q_proj", "v_proj"]}


def leaf(*shape, dtype=torch.float32, scale=1.0):
    return (torch.randn(shape, device=DEVICE) * scale).to(dtype).requires_grad_()


def data(*shape, dtype=torch.float32):
    return leaf(*shape, dtype=dtype).detach()


def indices(limit, *shape):
    return torch.randint(limit, shape, device=DEVICE)


def observe(function, make_arguments, seed):
    """Outputs, gradients and the arguments afterwards."""
    torch.manual_seed(seed)
    arguments = make_arguments()
    outputs = tree_leaves(function(*arguments))
    roots = [x for x in outputs if torch.is_tensor(x) and x.requires_grad]
    leaves = [x for x in tree_leaves(arguments) if torch.is_tensor(x) and x.requires_grad]
    torch.manual_seed(seed)
    upstream = [torch.randn(x.shape, device=x.device).to(x.dtype) for x in roots]
    gradients = torch.autograd.grad(roots, leaves, upstream, allow_unused=True) if roots and leaves else ()
    tracked = [getattr(x, "requires_grad", None) for x in outputs]
    return [*outputs, *gradients, *filter(torch.is_tensor, tree_leaves(arguments)), *tracked]


def assert_as_eager(function, *makers, fallbacks=()):
    """Call one compiled function with each maker's arguments in turn, and only then compare."""
    compiled = distfuse.jit(function, strict=True)
    got, want = ([observe(f, make, seed) for seed, make in enumerate(makers)] for f in (compiled, function))
    for got_call, want_call in zip(got, want, strict=True):
        tolerance = max(TOLERANCE.get(x.dtype, 0) for x in want_call if torch.is_tensor(x))
        for a, b in zip(got_call, want_call, strict=True):
            if torch.is_tensor(b):
                close = tolerance * (b.is_floating_point() or b.is_complex())
                scale = max(1, float(b.detach().nan_to_num(0, 0, 0).abs().max())) if close and b.numel() else 1
                torch.testing.assert_close(a, b, rtol=close, atol=close * scale, equal_nan=True)
            else:
                assert a == b
    explanation = distfuse.explain(compiled)
    assert explanation.compilations
    assert fallbacks is None or [fallback.name for fallback in explanation.fallbacks] == list(fallbacks)
    return explanation


def llama(dtype=torch.float32, layers=3, lora=True, device=DEVICE, sizes=None, **options):
    """Both adapter factors are random: with PEFT's zeros, half of the gradients are zero whatever is computed."""
    import peft  # These take seconds, in each worker of a hunt that needs no model.
    import transformers

    torch.manual_seed(0)
    small = {"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 96}
    small |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
    config = transformers.LlamaConfig(num_hidden_layers=layers, use_cache=False, **small | (sizes or {}))
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
        if lora:
            settings = {"r": 8, "lora_alpha": 16, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | options
            model = peft.get_peft_model(model, peft.LoraConfig(**settings))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.05)
    return model.train()


def tokens(rows=2, length=20, seed=0, padded=False):
    ids = torch.randint(3, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(seed))
    batch = {"input_ids": ids, "labels": ids.clone()}
    if padded:
        batch["attention_mask"] = torch.ones_like(ids)
        batch["attention_mask"][0, -3:], batch["labels"][0, -3:] = 0, -100
    return {name: tensor.to(DEVICE) for name, tensor in batch.items()}


def gradients_of(model):
    return torch.cat([p.grad.flatten().float() for p in model.parameters() if p.requires_grad])


def train_step(model, batch, autocast=None):
    model.zero_grad()
    with torch.autocast(DEVICE, autocast, enabled=autocast is not None):
        loss = model(**batch).loss
    loss.backward()
    return loss.detach(), gradients_of(model)


def distance(got, want):
    return ((got.float() - want.float()).norm() / want.float().norm()).item()


def waits_before_it_touches_memory(machine_code):
    """For the kernel before it, on every path: ACQBULK is that wait, and a predicate would stand before its name."""
    first = re.search(r"(@\S+\s+)?\b(ACQBULK|LDG|LDGSTS|STG|LD|ST|ATOMG?|REDG?|BRA|EXIT)\b", machine_code)
    return first[0] == "ACQBULK"


def blocks_asking_dynamo(patch):
    """Gives a list that gets each block that goes to its own guards."""
    from distfuse.hf.forwards import BlockForward

    blocks, run = [], BlockForward.run
    patch.setattr(BlockForward, "run", lambda self, *given: blocks.append(self.module) or run(self, *given))
    return blocks
