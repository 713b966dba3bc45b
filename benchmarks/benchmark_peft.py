"""Trains LoRA adapters on a model with random weights, and reports speed, memory and loss.

Run it alone, or under mpirun or torchrun.
"""

import argparse
import math
import resource
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import harness
import models
import systems
import torch
import torch.distributed as dist
import transformers
from harness import DTYPES, Batch, BenchmarkError, clock, positive
from transformers.pytorch_utils import Conv1D

import distfuse

# Dense bf16, from the makers' data sheets. The first name that matches counts.
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "L40S": 362}


def mesh_sizes(text: str) -> dict[str, int]:
    pairs = [part.strip().partition("=") for part in text.split(",")]
    sizes = {axis: int(size) for axis, _, size in pairs if size.removeprefix("-").isdecimal()}
    if len(sizes) < len(pairs) or not sizes.keys() <= {"dp", "fsdp", "ep", "cp", "tp"}:
        raise argparse.ArgumentTypeError("give dp, fsdp, ep, cp and tp at most once each, as in dp=2,tp=2")
    return sizes


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--model", required=True, help=f"a name or a folder; these need no network: {', '.join(models.KNOWN)}")
    add("--trust-remote-code", action="store_true", help="run the model's own code, if it is none of those")
    add("--attn-implementation", help="eager or sdpa, say; by default transformers chooses")
    add("--fixed-num-hidden-layers", type=positive, help="build the model with this many layers")
    add("--compile", choices=["distfuse", "eager", "inductor"], default="distfuse", help="inductor is torch.compile")
    add("--max-steps", type=positive, default=100, help="optimizer steps, the skipped ones included")
    add("--skip-iters", type=int, default=5, help="first steps that stay out of the throughput")
    add("--mbs", type=positive, default=1, help="rows in a micro-batch, on each data-parallel rank")
    add("--grad-acc-steps", type=positive, default=1, help="micro-batches in a step")
    add("--seq-length", type=positive, default=2048, help="tokens in a row")
    add("--var-seq-length", action="store_true", help="draw each length from a quarter of --seq-length to all of it")
    add("--gradient-checkpointing", action="store_true", help="recompute activations")
    add("--dtype", choices=["auto", *DTYPES], default="auto", help="auto: bf16 on a GPU, fp32 on a CPU")
    add("--mesh", type=mesh_sizes, help="such as dp=2,tp=2 or fsdp=-1; by default the ranks are data parallel")
    add("--peak-tflops", type=positive, help="of one GPU, if it is not a well-known one")
    add("--json", type=Path, help="write the report here")
    add("--verbose", action="store_true", help="print every step, and what distfuse compiled")
    options = parser.parse_args()
    if not 0 <= options.skip_iters < options.max_steps:
        parser.error("--skip-iters must be at least 0 and below --max-steps, to leave a step to time")
    if options.seq_length < 2:
        parser.error("--seq-length must be at least 2, to leave a token to predict")
    return options


def load_config(name: str, layers: int | None, trust_remote_code: bool) -> Any:
    if name in models.KNOWN and not Path(name).is_dir():
        return models.known_config(name, layers)
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        raise BenchmarkError(
            f"Cannot load the configuration of {name}. Give a folder with a config.json, pass --trust-remote-code if "
            f"it has code of its own, or choose from {', '.join(models.KNOWN)}. {error}"
        ) from None
    config.use_cache = False
    if layers:
        for key, value in list(vars(config).items()):
            if key.endswith("layer_types") and value:
                setattr(config, key, [value[layer % len(value)] for layer in range(layers)])
        config.num_hidden_layers = layers
    return config


def active_weights(model: Any) -> float:
    """Weights that one token is multiplied by: the head's, and of routed experts only the chosen share."""
    config = model.config
    experts = next(
        (n for key in ("n_routed_experts", "num_local_experts", "num_experts") if (n := getattr(config, key, 0))), 0
    )
    share = getattr(config, "num_experts_per_tok", experts) / experts if experts else 1
    total = 0.0
    for name, module in model.named_modules():
        routed = "experts" in name.split(".")
        if routed or isinstance(module, torch.nn.Linear | Conv1D):
            size = sum(weight.numel() for weight in module.parameters(recurse=False) if weight.dim() > 1)
            total += size * (share if routed else 1)
    return total


def step_flops(config: Any, weights: float, batches: list[Batch]) -> float:
    """Frozen GEMMs forward and for the input gradient, and causal attention. Recomputation earns nothing."""
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    key = getattr(config, "qk_nope_head_dim", 0) + getattr(config, "qk_rope_head_dim", 0) or width
    per_position = (
        3 * config.num_hidden_layers * config.num_attention_heads * (key + getattr(config, "v_head_dim", width))
    )
    return sum(b["input_ids"].numel() * (4 * weights + per_position * b["input_ids"].shape[1]) for b in batches)


def draw_batches(options: argparse.Namespace, vocabulary: int, stream: int, device: torch.device) -> Iterator[Batch]:
    """Ranks that share a stream get the same tokens. All get the same lengths, so that none waits for another."""
    lengths, tokens = torch.Generator().manual_seed(0), torch.Generator().manual_seed(1 + stream)
    shortest = max(2, options.seq_length // 4) if options.var_seq_length else options.seq_length
    while True:
        length = int(torch.randint(shortest, options.seq_length + 1, (), generator=lengths))
        ids = torch.randint(vocabulary, (options.mbs, length), generator=tokens).to(device)
        yield {"input_ids": ids, "labels": ids.clone()}


def data_stream(mesh: Any) -> tuple[int, int]:
    """Which stream of data this rank reads, and how many there are."""
    stream, streams = 0, 1
    for axis in mesh.mesh_dim_names if mesh is not None else ():
        if axis not in ("cp", "tp"):
            stream, streams = stream * mesh[axis].size() + mesh.get_local_rank(axis), streams * mesh[axis].size()
    return stream, streams


def merge_ranks(steps_by_rank: list[list[dict[str, Any]]], streams: int) -> list[dict[str, Any]]:
    return [
        {
            "ms": max(step["ms"] for step in steps),
            "compiled": any(step["compiled"] for step in steps),
            "loss": statistics.mean(step["loss"] for step in steps),
            "tokens": streams * steps[0]["tokens"],
            "flops": streams * steps[0]["flops"],
        }
        for steps in zip(*steps_by_rank)
    ]


def throughput(steps: list[dict[str, Any]], skipped: int) -> dict[str, Any]:
    """A step in which any rank compiled stays out too, however late it comes."""
    timed = [step for step in steps[skipped:] if not step["compiled"]]
    if not timed:
        raise BenchmarkError("Every step after --skip-iters compiled something. Raise --max-steps.")
    seconds = sum(step["ms"] for step in timed) / 1e3
    times = harness.summarize([step["ms"] for step in timed])
    return times | {
        "timed_steps": len(timed),
        "tokens_per_s": sum(step["tokens"] for step in timed) / seconds,
        "tflops": sum(step["flops"] for step in timed) / seconds / 1e12,
        "compiling_steps": sum(step["compiled"] for step in steps),
        "compile_s": sum(step["ms"] for step in steps if step["compiled"]) / 1e3,
        "warm_up_s": sum(step["ms"] for step in steps[:skipped] if not step["compiled"]) / 1e3,
    }


def print_result(result: dict[str, Any]) -> None:
    memory = f"{result['host_gib']:.2f} GiB on the host"
    if "allocated_gib" in result:
        memory = f"{result['allocated_gib']:.2f} GiB allocated, {result['reserved_gib']:.2f} GiB reserved"
    share = f"{result['share_of_peak']:.1%}" if result["share_of_peak"] else "unknown (see --peak-tflops)"
    print(
        f"Loading        {result['load_s']:.1f} s",
        f"Compiling      {result['compile_s']:.1f} s in {result['compiling_steps']} steps",
        f"Warming up     {result['warm_up_s']:.1f} s",
        f"Step time      {result['median_ms']:.2f} ms median, {result['mean_ms']:.2f} mean of {result['timed_steps']}",
        f"Throughput     {result['tokens_per_s']:.0f} tokens/s, {result['tflops']:.3g} TFLOP/s",
        f"Share of peak  {share}",
        f"Peak memory    {memory}",
        f"Loss           {result['losses'][0]:.4f} at first, {result['losses'][-1]:.4f} at last",
        sep="\n",
    )
    if "fusions" in result:
        print(f"distfuse       {result['fusions']} fusions, {len(result['fallbacks'])} fallbacks")


def benchmark(options: argparse.Namespace, world: Any) -> None:
    def say(text: object) -> None:
        if world.rank == 0:
            print(text, flush=True)

    device = world.device
    if options.dtype == "auto":
        options.dtype = "bf16" if device.type == "cuda" else "fp32"
    dtype = DTYPES[options.dtype]
    if options.mesh is None and world.size > 1:
        options.mesh = {"dp": world.size}
    mesh = distfuse.device_mesh(**options.mesh) if options.mesh else None

    start = clock(device)
    config = load_config(options.model, options.fixed_num_hidden_layers, options.trust_remote_code)
    model = models.random_model(config, dtype, options.attn_implementation, device, options.trust_remote_code)
    built_in = options.model in models.KNOWN and not Path(options.model).is_dir()
    source = "built-in sizes, offline, on transformers' own" if built_in else "its configuration, on"
    say(f"{options.model}: {source} {type(model).__name__}; {config.num_hidden_layers} layers of random weights.")
    weights = active_weights(model)
    if options.gradient_checkpointing:
        model.gradient_checkpointing_enable()
    model = models.add_lora(model).train()
    if mesh is not None:
        model = distfuse.shard(model, mesh)
    if options.compile == "distfuse":
        model = distfuse.jit(model)
    elif options.compile == "inductor":
        torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = options.gradient_checkpointing
        model.compile()
    optimizer = harness.adamw(model)
    load_s = clock(device) - start

    stream, streams = data_stream(mesh)
    source_of_batches = draw_batches(options, config.vocab_size, stream, device)
    steps: list[dict[str, Any]] = []
    for index in range(options.max_steps):
        batches = [next(source_of_batches) for _ in range(options.grad_acc_steps)]
        if index == options.skip_iters:
            harness.reset_peak_memory(device)
        graphs, start = systems.graphs_captured(), clock(device)
        loss = harness.train_step(model, optimizer, batches, dtype)
        step = {"ms": 1e3 * (clock(device) - start), "compiled": systems.graphs_captured() > graphs}
        step |= {"loss": float(loss), "tokens": sum(batch["input_ids"].numel() for batch in batches)}
        steps.append(step | {"flops": step_flops(config, weights, batches)})
        if not math.isfinite(step["loss"]):
            raise BenchmarkError(f"The loss is {step['loss']} at step {index + 1}. Compare with --compile eager.")
        if options.verbose or index % 10 == 0:
            say(
                f"step {index + 1:4}  loss {step['loss']:.4f}  {step['ms']:.2f} ms"
                + "  compiled" * bool(step["compiled"])
            )

    memory = harness.peak_memory(device) | {"host_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}
    gathered: list[Any] = [(steps, memory)] * world.size
    if world.size > 1:
        dist.all_gather_object(gathered, (steps, memory))
    if world.rank:
        return
    steps = merge_ranks([rank_steps for rank_steps, _ in gathered], streams)
    result = throughput(steps, options.skip_iters) | {key: max(peak[key] for _, peak in gathered) for key in memory}
    name = harness.hardware(device)["device"] if device.type == "cuda" and dtype == torch.bfloat16 else ""
    peak = options.peak_tflops or next((tflops for gpu, tflops in PEAK_TFLOPS.items() if gpu in name), None)
    result |= {
        "load_s": load_s,
        "losses": [step["loss"] for step in steps],
        "tokens": [step["tokens"] for step in steps],
    }
    result["share_of_peak"] = result["tflops"] / (peak * world.size) if peak else None
    if options.compile == "distfuse":
        result |= systems.explanation(model)
        if options.verbose:
            say(distfuse.explain(model))
    print_result(result)
    if options.json:
        settings = {key: value for key, value in vars(options).items() if key != "json"} | {"ranks": world.size}
        harness.write_report(options.json, harness.make_report("peft", device, settings=settings, result=result))


def main() -> None:
    options = parse_arguments()
    try:
        benchmark(options, distfuse.init())
    except BenchmarkError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
