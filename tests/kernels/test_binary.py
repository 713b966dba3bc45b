import pickle

import pytest

from distfuse.kernels import binary as module
from distfuse.kernels.binary import compile_kernel, disassemble, function_from_source

SOURCE = """
import triton
import triton.language as tl

@triton.jit
def rows(x, stride, BLOCK: tl.constexpr):
    row = x + tl.program_id(0) * stride + tl.arange(0, BLOCK)
    values = tl.load(row)
    tl.store(row, values / tl.sum(values, 0))

@triton.jit
def described(x, size):
    descriptor = tl.make_tensor_descriptor(x, [size, 64], [64, 1], [8, 64])
    descriptor.store([0, 0], descriptor.load([8, 0]))
"""


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DISTFUSE_CACHE_DIR", str(tmp_path))


def build(source=SOURCE, stride="i64:16", block=1024, warps=4):
    function = function_from_source(source, "rows")
    return compile_kernel(function, {"x": "*fp32", "stride": stride}, {"BLOCK": block}, arch=90, warps=warps, stages=1)


def test_a_binary_describes_itself_and_pickles():
    binary = build()
    assert (binary.name, binary.warps, binary.types, binary.spills) == ("rows", 4, ("*fp32", "i64:16"), 0)
    assert binary.registers > 0 and binary.shared > 0 and binary.cubin.startswith(b"\x7fELF")
    assert pickle.loads(pickle.dumps(binary)) == binary


def test_declared_divisibility_gives_128_bit_loads():
    assert "LDG.E.128" in disassemble(build())
    assert "LDG.E.128" not in disassemble(build(stride="i64"))


def test_spills_are_reported():
    assert build(block=65536, warps=32).spills > 0


def test_the_cache_is_by_content_and_survives_damage(tmp_path, monkeypatch):
    lowerings = []
    lower = module.lower
    monkeypatch.setattr(module, "lower", lambda *args, **kwargs: lowerings.append(1) or lower(*args, **kwargs))
    first = build()
    assert build() == first and len(lowerings) == 1
    (entry,) = tmp_path.rglob("*.kernel")
    entry.write_text(entry.read_text().replace('"warps": 4', '"warps": 8'))
    assert build().warps == 4 and len(lowerings) == 2
    assert build(SOURCE.replace("values / ", "values - ")).cubin != first.cubin


def test_a_kernel_that_needs_scratch_memory_is_refused():
    function = function_from_source(SOURCE, "described")
    with pytest.raises(NotImplementedError, match="scratch"):
        compile_kernel(function, {"x": "*fp32", "size": "i32"}, {}, arch=90, warps=4, stages=1)


def test_a_signature_out_of_order_is_refused():
    function = function_from_source(SOURCE, "rows")
    with pytest.raises(TypeError, match="in order"):
        compile_kernel(function, {"stride": "i32", "x": "*fp32"}, {"BLOCK": 8}, arch=90, warps=4, stages=1)


def test_a_missing_function_is_named():
    with pytest.raises(ValueError, match="'columns'"):
        function_from_source(SOURCE, "columns")
