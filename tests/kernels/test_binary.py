import pickle

import pytest

from distfuse.kernels import binary as module
from distfuse.kernels.binary import compile_kernel, disassemble, function_from_source
from tests.support import waits_before_it_touches_memory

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


def build(source=SOURCE, stride="i64:16", block=1024, warps=4, arch=90):
    function = function_from_source(source, "rows")
    return compile_kernel(
        function, {"x": "*fp32", "stride": stride}, {"BLOCK": block}, arch=arch, warps=warps, stages=1
    )


def test_a_binary_describes_itself_and_pickles():
    binary = build()
    assert (binary.name, binary.warps, binary.types, binary.spills) == ("rows", 4, ("*fp32", "i64:16"), 0)
    assert binary.registers > 0 and binary.shared > 0 and binary.cubin.startswith(b"\x7fELF")
    assert pickle.loads(pickle.dumps(binary)) == binary


@pytest.mark.parametrize(("arch", "early"), [(80, False), (90, True)])
def test_a_kernel_waits_for_the_one_before_where_it_can_start_early(arch, early):
    binary = build(arch=arch)
    assert binary.starts_early == waits_before_it_touches_memory(disassemble(binary)) == early


def test_declared_divisibility_gives_128_bit_loads():
    assert "LDG.E.128" in disassemble(build())
    assert "LDG.E.128" not in disassemble(build(stride="i64"))


def test_spills_are_reported():
    assert build(block=65536, warps=32).spills > 0


@pytest.fixture
def lowerings(monkeypatch):
    seen, lower = [], module.lower
    monkeypatch.setattr(module, "lower", lambda *args, **kwargs: seen.append(1) or lower(*args, **kwargs))
    return seen


def test_the_cache_is_by_content_and_survives_damage(tmp_path, lowerings):
    first = build()
    assert build() == first and len(lowerings) == 1
    (entry,) = tmp_path.rglob("*.kernel")
    entry.write_bytes(entry.read_bytes().replace(b'"warps": 4', b'"warps": 8'))
    assert build().warps == 4 and len(lowerings) == 2
    assert build(SOURCE.replace("values / ", "values - ")).cubin != first.cubin
    (other,) = set(tmp_path.rglob("*.kernel")) - {entry}
    other.replace(entry)
    assert build().cubin == first.cubin and len(lowerings) == 4


def test_another_triton_gpu_distfuse_or_setting_compiles_anew(lowerings, monkeypatch):
    changes = [
        lambda: None,
        lambda: monkeypatch.setattr("triton.__version__", "3.99.0"),
        lambda: monkeypatch.setattr("distfuse.internals.triton_api._build_sizes", lambda *_: (1, 2)),
        lambda: monkeypatch.setattr(module, "_OWN_VERSION", "next"),
        lambda: monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0"),
        lambda: monkeypatch.setenv("DISABLE_PTXAS_OPT", "1"),
    ]
    for count, change in enumerate(changes, 1):
        change()
        build(block=32)
        assert len(lowerings) == count
    assert build(block=32, arch=80).cubin != build(block=32).cubin and len(lowerings) == count + 1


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
