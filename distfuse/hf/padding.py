"""What a model's outermost call has to do with padding: it counts tokens, and gives zeros under `padding="skip"`."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from distfuse.capture.log import CompileLog
from distfuse.capture.packing.packer import COMPUTED, FEWEST_TOKENS, Request
from distfuse.hf.forwards import CompiledForward


class _Local(threading.local):
    def __init__(self) -> None:
        self.calls: dict[CompileLog, tuple[nn.Module, Request, list[Request]]] = {}
        self.read: dict[nn.Module, Tensor] = {}


_local = _Local()


@contextlib.contextmanager
def reading_only(module: nn.Module, positions: Tensor) -> Iterator[None]:
    """For a caller that knows at which positions it will read the module's outputs. Others may then be anything."""
    _local.read[module] = positions
    try:
        yield
    finally:
        _local.read.pop(module, None)


def request_for(module: nn.Module, log: CompileLog) -> Request:
    """For a step. What an inner module returns is not the model's output, so it must be right at padding too."""
    if log not in _local.calls:
        return Request()
    root, outermost, requests = _local.calls[log]
    kept = _local.read.get(module, outermost.kept if module is root else None)
    requests.append(Request(outermost.padded and (module is root or kept is not None), kept))
    return requests[-1]


def call_model(
    log: CompileLog, forward: CompiledForward, run: Callable[[Any, Any], Any], args: Any, kwargs: Any
) -> Any:
    arguments = {} if log in _local.calls else forward.by_name(args, kwargs)
    tokens = next((x for x in map(arguments.get, ("input_ids", "inputs_embeds")) if isinstance(x, Tensor)), None)
    if tokens is None or tokens.dim() < 2:
        return run(args, kwargs)
    mask, count = arguments.get("attention_mask"), len(tokens) * tokens.shape[1]
    has_mask = isinstance(mask, Tensor) and mask.dim() == 2
    # The mask of an encoder and decoder is that of the encoder, and its outputs are the decoder's.
    skips = (
        has_mask
        and log.padding == "skip"
        and not getattr(getattr(forward.module, "config", None), "is_encoder_decoder", False)
    )
    outermost, requests = Request(has_mask and count >= FEWEST_TOKENS, mask if skips else None), list[Request]()
    _local.calls[log] = forward.module, outermost, requests
    try:
        outputs = run(args, kwargs)
    finally:
        del _local.calls[log]
    log.tokens_given += count
    log.tokens_computed += count - sum(request.skipped for request in requests)
    if outermost.padded and log.padding != "compute" and not any(x.padded and x.looked for x in requests):
        log.declined[f"{COMPUTED}the model does not run as a whole step"] = None
    if outermost.kept is None:
        return outputs
    return _with_zeros(outputs, outermost.kept[:, -tokens.shape[1] :] == 0, arguments.get("logits_to_keep"))


def _with_zeros(output: Any, padding: Tensor, logits_to_keep: Any) -> Any:
    """In each tensor that has a vector for each token, or for each whose logits are kept."""
    if isinstance(output, dict):
        for name, part in list(output.items()):
            output[name] = _with_zeros(part, padding, logits_to_keep)
    elif type(output) is tuple:
        return tuple(_with_zeros(part, padding, logits_to_keep) for part in output)
    elif isinstance(output, Tensor) and output.dim() == 3 and output.is_floating_point():
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        for own in [padding] if kept is None else [padding[:, kept], padding]:
            if own.shape == output.shape[:2]:
                return output.masked_fill(own.to(output.device)[..., None], 0)
    return output
