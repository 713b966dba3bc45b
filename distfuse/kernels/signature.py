"""How kernels declare their parameters, and Triton's names for torch's types."""

from typing import Any

import torch
import triton.language as tl

TYPE_NAMES = {
    torch.bool: "i1",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.uint8: "u8",
    torch.uint16: "u16",
    torch.uint32: "u32",
    torch.uint64: "u64",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}


class MultipleOf16(tl.dtype):
    """Annotates an integer that is divisible by 16, which is what lets strided loads be 128 bits wide."""


int32x16: Any = MultipleOf16("int32")
int64x16: Any = MultipleOf16("int64")


def pointer_type(dtype: torch.dtype) -> str:
    """Triton's name for a pointer to `dtype`."""
    if dtype not in TYPE_NAMES:
        raise TypeError(f"a kernel cannot take a {dtype} tensor: cast it to, or view it as, a real or integer type")
    return "*" + TYPE_NAMES[dtype]
