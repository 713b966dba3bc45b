"""Annotated fusions against whole tensors. Runs on any number of ranks; meshes of two axes are widest on four."""

import itertools
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import distfuse
from distfuse import DataType, FusionDefinition, ParallelType
from distfuse.internals.distributed_api import observe_collectives
from distfuse.mesh.spmd import exchange
from distfuse.multidevice import DeviceMesh
from distfuse.nvfuser import variants

pytestmark = pytest.mark.mpi
X, Y = ParallelType.mesh_x, ParallelType.mesh_y


@pytest.fixture
def world():
    torch.manual_seed(0)
    return distfuse.init()


def place(tensor, mesh, **dims):
    """`x=0` shards dimension 0 over mesh_x."""
    tensor.set_device_mesh(mesh)
    given = sorted((dim, {"x": X, "y": Y}[name].value) for name, dim in dims.items() if dim is not None)
    for splits, (dim, axis) in enumerate(given):
        tensor.outer_split(dim + splits, mesh.shape[axis])
        tensor.axis(dim + splits).parallelize(ParallelType(axis))
    return tensor


def part(whole, mesh, x=None, y=None):
    world = distfuse.init()
    for axis, dim in ((-2, y), (-1, x)):
        if dim is not None:
            whole = whole.chunk(mesh.shape[axis], dim)[mesh.coordinates(world.rank)[axis]]
    return whole.contiguous().to(world.device)


def collectives(fd):
    lowered = distfuse.explain(fd).graphs[-1].stages["forward"]
    return re.findall(r"target=<(all_\w+|reduce_scatter|broadcast|send|receive) ", lowered)


def run(build, reference, mesh, inputs, dims, result_dims, expected=None):
    """`dims` has each input's sharded dimension. `build` gets tensors of any size."""
    with FusionDefinition() as fd:
        values = [place(fd.define_tensor([-1] * x.dim(), dtype=x.dtype), mesh, x=dim) for x, dim in zip(inputs, dims)]
        for result in build(fd.ops, *values):
            fd.add_output(result)
    got = fd.execute([part(x, mesh, dim) for x, dim in zip(inputs, dims)])
    want = [part(x, mesh, dim) for x, dim in zip(reference(*inputs), result_dims, strict=True)]
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4, equal_nan=True)
    if mesh.size > 1:
        assert [s.axis_sharded_on(X) for s in fd.fec.get_output_shardings()] == [
            -1 if d is None else d for d in result_dims
        ]
        assert expected is None or collectives(fd) == expected
    return fd


@pytest.mark.parametrize("backwards", [False, True])
def test_each_change_of_sharding_costs_one_collective(world, backwards):
    mesh, x = DeviceMesh(range(world.size)[:: 1 - 2 * backwards]), torch.randn(2 * world.size, 3 * world.size)
    for old, new in itertools.product([None, 0, 1], repeat=2):
        expected = [] if old in (None, new) else ["all_gather" if new is None else "all_to_all"]
        run(lambda _, x, new=new: [place(x + 1, mesh, x=new)], lambda x: [x + 1], mesh, [x], [old], [new], expected)
    for new, expected in ((None, "all_reduce"), (0, "reduce_scatter")):
        run(
            lambda ops, x, new=new: [place(2 * ops.sum(x, [0]), mesh, x=new)],
            lambda x: [2 * x.sum(0)],
            mesh,
            [x],
            [0],
            [new],
            [expected],
        )


def test_ops_across_and_along_a_sharded_axis(world):
    x, ids = torch.randn(4 * world.size, 6), torch.tensor([3, 0])
    x[-1, 0] = torch.nan
    run(
        lambda ops, x, ids: [
            *(
                ops.max(x, [0]),
                ops.var(x, [0]),
                ops.var(x, [1]),
                ops.triu(x),
                ops.cumsum(x, 0),
                ops.index_select(x, ids, 0),
            ),
            *(ops.reshape(ops.permute(x, [1, 0]), [x.size(1), 1, -1]), ops.cat([x, x], 1), ops.pad(x, [0, 0, 1, 1])),
        ],
        lambda x, ids: [
            *(x.amax(0), x.var(0), x.var(1), x.triu(), x.cumsum(0), x[ids]),
            *(x.T.reshape(6, 1, -1), torch.cat([x, x], 1), F.pad(x, [0, 0, 1, 1])),
        ],
        DeviceMesh(range(world.size)),
        [x, ids],
        [0, None],
        [None, None, 0, 0, None, None, 2, 0, None],
    )


@pytest.mark.parametrize("sequence", [None, 1])
def test_a_tensor_parallel_mlp_moves_only_activations(world, sequence):
    d = world.size
    inputs = [torch.randn(shape) for shape in [(2, 3 * d, 8), (4 * d, 8), (4 * d,), (8, 4 * d), (8,)]]
    run(
        lambda ops, x, up, up_bias, down, bias: [x + ops.linear(ops.relu(ops.linear(x, up, up_bias)), down, bias)],
        lambda x, up, up_bias, down, bias: [x + F.linear(F.linear(x, up, up_bias).relu(), down, bias)],
        DeviceMesh(range(d)),
        inputs,
        [sequence, 0, 0, 1, None],
        [sequence],
        ["all_gather", "reduce_scatter"] if sequence else ["all_reduce"],
    )


@pytest.mark.parametrize(("dims", "result", "expected"), [([None, 2], 1, []), ([1, 1], None, ["all_reduce"])])
def test_grouped_products_by_column_and_by_row(world, dims, result, expected):
    inputs = [torch.randn(7, 4 * world.size), torch.randn(2, 4 * world.size, 2 * world.size), torch.tensor([3, 7])]
    run(
        lambda ops, *xs: [ops.grouped_mm(*xs)],
        lambda x, w, _: [torch.cat([x[:3] @ w[0], x[3:] @ w[1]])],
        DeviceMesh(range(world.size)),
        inputs,
        [*dims, None],
        [result],
        expected,
    )


def test_every_change_on_a_mesh_of_two_axes(world):
    mesh = DeviceMesh(torch.arange(world.size).view(-1, min(2, world.size)))
    x = torch.randn(2 * world.size, 2 * world.size)
    layouts = [dict(), dict(x=0), dict(y=0, x=1), dict(y=1, x=0), dict(y=0, x=0)]
    for old in layouts:
        with FusionDefinition() as fd:
            value = place(fd.define_tensor([-1, -1]), mesh, **old)
            for new in layouts:
                fd.add_output(place(fd.ops.set(value), mesh, **new))
            fd.add_output(place(fd.ops.set(value @ value), mesh, y=0, x=1))
        want = [*(part(x, mesh, **new) for new in layouts), part(x @ x, mesh, y=0, x=1)]
        torch.testing.assert_close(fd.execute([part(x, mesh, **old)]), want, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("axis", range(3))
def test_a_sum_over_each_axis_of_a_mesh_of_three(world, axis):
    shape = [world.size if n == axis else 1 for n in range(3)]
    x = torch.randn(*shape, 5, device=world.device)
    with FusionDefinition() as fd:
        value = fd.define_tensor(x.shape)
        value.set_device_mesh(DeviceMesh(torch.arange(world.size).view(shape)))
        for dim, kind in enumerate([ParallelType.mesh_z, Y, X]):
            value.axis(dim).parallelize(kind)
        fd.add_output(fd.ops.sum(value, [0, 1, 2]))
    torch.testing.assert_close(fd.execute([x.narrow(axis, world.rank, 1)]), [x.sum((0, 1, 2))])


def test_a_rank_joins_a_collective_whose_result_it_does_not_need(world):
    mesh, x = DeviceMesh(range(world.size)), torch.randn(2 * world.size, 3)
    with FusionDefinition() as fd:
        total = fd.ops.sum(place(fd.define_tensor(x.shape), mesh, x=0), [0], keepdim=True)
        fd.add_output(place(fd.ops.pad(total, [0, 0, 0, world.size - 1]), mesh, x=0))
    want = F.pad(x.sum(0, True), [0, 0, 0, world.size - 1])
    torch.testing.assert_close(fd.execute([part(x, mesh, 0)]), [part(want, mesh, 0)])
    assert collectives(fd) == ["all_reduce"] * (world.size > 1)


def test_values_travel_between_meshes(world):
    first, last, everyone = DeviceMesh([0]), DeviceMesh([world.size - 1]), DeviceMesh(range(world.size))
    with FusionDefinition() as fd:
        x = place(fd.define_tensor([2 * world.size]), first)
        y = place(x + 1, last) * 2
        spread = place(fd.ops.set(y), everyone, x=0)
        for value in (y, spread, place(spread + 1, first)):
            fd.add_output(value)
    x, nothing = torch.randn(2 * world.size, device=world.device), torch.zeros(0, device=world.device)
    y = (x + 1) * 2
    want = [y if world.rank in last.ranks else nothing, part(y, everyone, 0), nothing if world.rank else y + 1]
    torch.testing.assert_close(fd.execute([x * (world.rank == 0)]), want)


class Attention(FusionDefinition):
    def __init__(self, shape, p, sharded=True):
        super().__init__()
        self.shape, self.p, self.sharded = shape, p, sharded

    def definition(self):
        self.inputs = q, k, v, grad = [self.define_tensor(self.shape, contiguity=True) for _ in range(4)]
        out, lse, seed, offset = self.ops.sdpfa_fwd(q, k, v, self.p, True, None)
        for result in (out, *self.ops.sdpfa_bwd(grad, q, k, v, out, lse, self.p, True, seed, offset, None)):
            self.add_output(result)

    def multidevice_schedule(self):
        mesh = self.sched._create_device_mesh(range(dist.get_world_size()))
        for tensor in self.inputs:
            self.sched._set_device_mesh(tensor, mesh)
            if self.sharded:
                self.sched.parallelize(tensor, 0, X)


def everyones(x):
    parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, x.contiguous())
    return torch.cat(parts)


def test_head_parallel_attention_compiles_once_and_talks_to_nobody(world):
    shape = [world.size, 2, 3, 16, 8]
    for _ in range(3):
        q, k, v, grad = (x[world.rank].to(world.device).requires_grad_() for x in torch.randn(4, *shape))
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        want = [x[None] for x in (out, *torch.autograd.grad(out, (q, k, v), grad))]
        fd = Attention(shape, 0.0)
        torch.testing.assert_close(fd.execute([x[None] for x in (q, k, v, grad)]), want, atol=1e-4, rtol=1e-4)
    assert distfuse.explain(fd).compilations == 1 and not collectives(fd)


def test_dropout_differs_between_shards_and_agrees_between_replicas(world):
    shape = [world.size, 2, 3, 16, 8]
    same = [x.to(world.device) for x in torch.randn(4, 1, *shape[1:])]
    torch.manual_seed(world.rank)
    shards = list(map(everyones, Attention(shape, 0.5).execute(same)))
    assert not any(torch.equal(a, b) for a, b in itertools.combinations(shards[0], 2))
    torch.manual_seed(world.rank)
    replica = Attention(shape, 0.5, sharded=False).execute([x.expand(shape) for x in same])
    torch.testing.assert_close(replica, shards, atol=1e-4, rtol=1e-4)


def test_a_weight_with_a_mesh_axis_and_a_scattered_sum(world):
    class Model(FusionDefinition):
        def definition(self):
            self.x, self.weight = self.define_tensor([4 * world.size, 6]), self.define_tensor([world.size, 5, 6])
            self.out = self.ops.sum(self.ops.linear(self.x, self.weight), [0])
            self.add_output(self.out)

        def multidevice_schedule(self):
            mesh = self.sched._create_device_mesh(range(world.size))
            for tensor in (self.x, self.weight, self.out):
                self.sched._set_device_mesh(tensor, mesh)
            self.sched.parallelize(self.weight, 0, X)
            self.sched.split(self.out, -2, world.size, False)
            self.sched.parallelize(self.out, -3, X)

    x, weight, mesh = torch.randn(4 * world.size, 6), torch.randn(world.size, 5, 6), DeviceMesh(range(world.size))
    fd, inputs = Model(), [part(x, mesh), part(weight, mesh, 0)]
    torch.testing.assert_close(fd.validate(inputs), [part(x @ weight.sum(0).T, mesh, 0)], atol=1e-4, rtol=1e-4)
    scope = {}
    exec(fd.last_repro_script(), scope)
    assert repr(scope["fd"]) == repr(fd) and scope["outputs"][0].shape == (4, 5)


def test_one_rank_may_recompile_alone(world):
    mesh, x = DeviceMesh(range(world.size)), torch.randn(2 * world.size, 3)
    for _ in range(2):
        run(lambda ops, x: [ops.sum(x)], lambda x: [x.sum()], mesh, [x], [0], [None])
        if world.rank == 0:
            variants.compiled_for.cache_clear()


def heard(fd, inputs):
    calls = []
    stop = observe_collectives(calls.append)
    try:
        return fd.execute(inputs), calls
    finally:
        stop()


def test_small_independent_sums_share_a_message_whichever_rank_has_symbolic_sizes(world, monkeypatch):
    monkeypatch.setattr(exchange, "SMALL_BYTES", 64)
    mesh, inputs = DeviceMesh(range(world.size)), [torch.randn(2 * world.size, n) for n in (3, 40, 5)]
    with FusionDefinition() as fd:
        xs = [place(fd.define_tensor([-1, -1] if world.rank else x.shape), mesh, x=0) for x in inputs]
        for x in xs:
            fd.add_output((total := fd.ops.sum(x, [0])) + 1)
        fd.add_output(fd.ops.sum(x * total))
    got, calls = heard(fd, [part(x, mesh, 0) for x in inputs])
    want = [*(x.sum(0) + 1 for x in inputs), (inputs[2] * inputs[2].sum(0)).sum()]
    torch.testing.assert_close(got, [part(x, mesh) for x in want], atol=1e-4, rtol=1e-4)
    assert [call.numel for call in calls] == [3 + 5, 40, 1] * (world.size > 1)
    assert len({call.mark for call in calls}) == 2 * (world.size > 1)


@pytest.mark.parametrize("first", [False, True])
def test_an_independent_product_runs_while_an_all_reduce_does(world, first):
    def build(ops, x, weight, other):
        early = first and other @ other
        total = (x @ weight) @ other
        return [total, early or other @ other]

    inputs = [torch.randn(8, 32 * world.size), torch.randn(32 * world.size, 96), torch.randn(96, 96) / 96]
    mesh = DeviceMesh(range(world.size))
    fd = run(build, lambda x, w, o: [x @ w @ o, o @ o], mesh, inputs, [1, 0, None], [None, None], ["all_reduce"])
    plan = [step for step in fd._variant.program.forward.schedule.steps if not isinstance(step, tuple)]
    names = [step.attrs["target"].function.__name__ if step.op == "call" else step.op for step in plan]
    assert world.size == 1 or names == ["matmul", "all_reduce", "matmul", "wait_tensor", "matmul"]


def test_dtensors_bring_their_shardings(world):
    mesh = init_device_mesh(world.device.type, [world.size])
    x, weight = torch.randn(3, 2 * world.size), torch.randn(4 * world.size, 2 * world.size)
    for given, result in [((Replicate(), Shard(0)), Shard(1)), ((Shard(1), Shard(1)), Replicate())]:
        with FusionDefinition() as fd:
            fd.add_output(fd.ops.linear(fd.define_tensor([-1, -1]), fd.define_tensor([-1, -1])))
        inputs = [distribute_tensor(whole, mesh, [placement]) for whole, placement in zip((x, weight), given)]
        for _ in range(2):
            (out,) = distfuse.execute_with_dtensors(fd, inputs)
        assert out.placements == (result,)
        torch.testing.assert_close(out.full_tensor().cpu(), x @ weight.T, atol=1e-4, rtol=1e-4)
    with pytest.raises(ValueError, match=r"input 0 is .*Replicate.* redistribute"):
        distfuse.execute_with_dtensors(fd, [inputs[0].redistribute(mesh, [Replicate()]), inputs[1]])


def test_meshes_and_sizes_that_do_not_fit_are_refused(world):
    def attempt(size, local, annotate):
        with FusionDefinition() as fd:
            x = fd.define_tensor([size], dtype=DataType.Float)
            fd.add_output(-x)
            annotate(x)
        fd.execute([torch.ones(local, device=world.device)])

    d, mesh = world.size, DeviceMesh(range(world.size))
    with pytest.raises(ValueError, match=f"needs {d + 1} ranks, but the job has {d}"):
        attempt(4, 4, lambda x: x.set_device_mesh(DeviceMesh(range(d + 1))))
    with pytest.raises(ValueError, match=f"outer_split .* {2 * d} and {d}"):
        attempt(2 * d, 2, lambda x: (x.set_device_mesh(mesh), x.axis(0).parallelize(X)))
    with pytest.raises(ValueError, match="set_device_mesh"):
        attempt(d, 1, lambda x: x.axis(0).parallelize(X))
    if d in (2, 4):
        with pytest.raises(ValueError, match="divides among 1, 3, 9 ranks"):
            attempt(9, 4, lambda x: place(x, mesh, x=0))
        with pytest.raises(ValueError, match=f"so 2 on each of {d} ranks"):
            attempt(2 * d, 2 * d, lambda x: place(x, mesh, x=0))


def test_the_example_in_the_docs_runs(world):
    page = (Path(__file__).parents[2] / "docs/fusion-definition.md").read_text().partition("## Many ranks")[2]
    scope = {}
    exec(re.findall(r"```python\n(.*?)```", page, re.S)[0], scope)
    want = scope["x"] @ scope["weight"].T
    dist.all_reduce(want)
    torch.testing.assert_close(scope["y"], want, atol=1e-4, rtol=1e-4)


def test_a_part_of_one_element_travels_whatever_its_stride(world):
    mesh, ids = DeviceMesh(range(world.size)), torch.arange(world.size, device=world.device)
    with FusionDefinition() as fd:
        fd.add_output(place(fd.ops.set(place(fd.define_tensor([-1], dtype=DataType.Int), mesh, x=0)), mesh))
    torch.testing.assert_close(fd.execute([ids[world.rank :: 5][:1]]), [ids])
