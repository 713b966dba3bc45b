"""Counter-based random numbers, in Triton and in torch, with the same bits.

A position goes through two rounds of an integer hash (multipliers from Chris Wellons's "lowbias32"), each keyed by
half of a 64-bit seed. That costs a fifth of Philox, so a dropout mask is cheaper to draw again than to store.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * tl.full([], 0x7FEB352D, tl.uint32)
    x = (x ^ (x >> 15)) * tl.full([], 0x846CA68B, tl.uint32)
    return x ^ (x >> 16)


@triton.jit
def uniform(seed: tl.tensor, position: tl.tensor) -> tl.tensor:
    bits = _mix(position.to(tl.uint32) + seed.to(tl.uint32))
    bits = _mix(bits ^ ((seed >> 32).to(tl.uint32) + (position >> 32).to(tl.uint32)))
    return (bits >> 8).to(tl.float32) * (1.0 / 16777216.0)


def uniform_in_torch(seed: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
    low = 0xFFFFFFFF

    def mix(x: torch.Tensor) -> torch.Tensor:
        x = ((x ^ (x >> 16)) * 0x7FEB352D) & low
        x = ((x ^ (x >> 15)) * 0x846CA68B) & low
        return x ^ (x >> 16)

    bits = mix((position + seed) & low)
    bits = mix(bits ^ (((seed >> 32) + (position >> 32)) & low))
    return (bits >> 8).float() / 16777216
