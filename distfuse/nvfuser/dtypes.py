"""nvFuser's names for dtypes."""

import contextlib
import enum

import torch


class DataType(enum.Enum):
    Null = None
    Bool = torch.bool
    Char = torch.int8
    Byte = torch.uint8
    Short = torch.int16
    Int32 = torch.int32
    Int = torch.int64
    Index = torch.int64
    UInt64 = torch.uint64
    Float8_e4m3fn = torch.float8_e4m3fn
    Float8_e5m2 = torch.float8_e5m2
    Float8_e8m0fnu = torch.float8_e8m0fnu
    Float4_e2m1fn_x2 = torch.float4_e2m1fn_x2
    Float4_e2m1fn = torch.float4_e2m1fn_x2
    Half = torch.float16
    BFloat16 = torch.bfloat16
    Float = torch.float32
    Double = torch.float64
    ComplexFloat = torch.complex64
    ComplexDouble = torch.complex128

    def __repr__(self) -> str:
        return f"DataType.{self.name}"


def torch_dtype_to_nvfuser_dtype(dtype: torch.dtype | type) -> DataType:
    """Also takes the Python types `bool`, `int`, `float` and `complex`."""
    try:
        return DataType(PYTHON_DTYPES[dtype] if isinstance(dtype, type) else dtype)
    except (KeyError, ValueError):
        raise TypeError(f"a fusion has no dtype for {dtype}: use one of {', '.join(map(repr, DataType))}") from None


PYTHON_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


def as_dtype(dtype: object) -> torch.dtype | None:
    if dtype is None:
        return None
    if isinstance(dtype, torch.dtype):
        with contextlib.suppress(ValueError):
            dtype = DataType(dtype)
    if not isinstance(dtype, DataType):
        raise TypeError("a DataType")
    if dtype is DataType.Float4_e2m1fn_x2:
        raise NotImplementedError("distfuse leaves out 4-bit floats: use DataType.Float8_e4m3fn or a wider dtype")
    return dtype.value


def category(dtype: torch.dtype) -> int:
    """0 for bool, 1 for integers, 2 for floats and 3 for complex numbers."""
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype != torch.bool)


def python_type(dtype: torch.dtype) -> type:
    return (bool, int, float, complex)[category(dtype)]


def widened(dtype: torch.dtype) -> torch.dtype:
    """Arithmetic on floats narrower than 32 bits gives float32."""
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype
