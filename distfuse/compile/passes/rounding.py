"""Where a result must be rounded as eager PyTorch rounds it.

Inside a kernel, half-precision results stay in float32 and multiplications fuse with additions, which is faster and
closer to the truth. But a comparison, a maximum or a cast must see the same number in every kernel that computes it.
"""

from collections.abc import Mapping

from distfuse.compile import ops
from distfuse.compile.ir import HALVES, Graph, Value, rebuild
from distfuse.compile.layout import in_memory
from distfuse.compile.pointwise import POINTWISE


def pin_rounding(graph: Graph) -> Graph:
    decisive: set[Value] = set()  # Its last bit can decide a comparison.
    visible: set[Value] = set()  # Half precision whose extra digits a cast would show.
    for value in reversed(graph.values):
        if in_memory(value) or value.op == "thin_matmul":
            continue
        if value in decisive or (value.op in POINTWISE and POINTWISE[value.op].jumps) or _truncates(value):
            decisive.update(arg for arg in value.args if arg.dtype.is_floating_point)
        if value in visible or value.op in ("cast", "bitcast"):
            visible.update(arg for arg in value.args if arg.dtype in HALVES)

    def replace(value: Value, new: Mapping[Value, Value]) -> Value | None:
        if value not in decisive and value not in visible:
            return None
        if value.op == "mul" or (value.dtype in HALVES and value.op in (*POINTWISE, "thin_matmul")):
            return ops.OPS[value.op].build(*(new[arg] for arg in value.args), exact=True)
        return None

    return rebuild(graph, replace)


def _truncates(value: Value) -> bool:
    return value.op in ("cast", "bitcast") and not value.dtype.is_floating_point
