"""Random fusions with random mesh annotations, against whole tensors in eager PyTorch.

`mpirun -np 4 python -m tests.trust.shardings -h`. Every rank draws the same programs.
"""

import argparse
import hashlib
import itertools
import math
import os
import sys
import time
import traceback
from dataclasses import dataclass
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import strategies as st

import distfuse
from distfuse import FusionDefinition, ParallelType
from distfuse.multidevice import DeviceMesh
from tests.support import TOLERANCE
from tests.trust import hunting
from tests.trust.programs import BATCH, KERNELS, drawn

# Each op in a fusion, and in torch. a and b are earlier values, r is the rank of a, d and e are two of its dimensions,
# p is the permutation that swaps those, and k is 1, 2 or 3.
ARITHMETIC = {
    **{code: code for code in ("{a} + {b}", "{a} * {b}", "{a} - {b} * {k}", "-{a}", "{a} * {a}.size({d})")},
    "ops.where({a} > 0, {a}, {b})": "torch.where({a} > 0, {a}, {b})",
    "ops.relu({a})": "{a}.relu()",
    "ops.triu({a}, {k} - 2)": "{a}.triu({k} - 2)",
    "{a} + ops.iota({a}.size(-1))": "{a} + torch.arange({a}.size(-1))",
    "ops.segment_set({a})": "{a}",
}
REDUCTIONS = {
    "ops.set(ops.sum({a}, [{d}]))": "{a}.sum({d})",
    "ops.set(ops.sum({a}, [{d}, {e}]))": "{a}.sum(({d}, {e}))",
    "{a} - ops.sum({a}, [{d}], keepdim=True)": "{a} - {a}.sum({d}, keepdim=True)",
    "{a} * ops.sum({b})": "{a} * {b}.sum()",
    "ops.max({a}, [{d}], keepdim=True)": "{a}.amax({d}, keepdim=True)",
    "ops.set(ops.min({a}, [{d}]))": "{a}.amin({d})",
    "ops.set(ops.prod(ops.sign({a}), [{d}]))": "{a}.sign().prod({d})",
    "{a} * ops.sum({b} > 0, [-1], keepdim=True)": "{a} * ({b} > 0).sum(-1, keepdim=True)",
    "ops.var({a}, [{d}], 0)": "{a}.var({d}, correction=0)",
    "ops.cumsum({a}, {d})": "{a}.cumsum({d})",
    "ops.topk({a}, {k}, {d}, True, True)[0]": "{a}.topk({k}, {d})[0]",
}
PRODUCTS = {
    "ops.matmul({a}, {b})": "{a} @ {b}",
    "ops.matmul({a}, ops.permute({a}, [*range({r} - 2), -1, -2]))": "{a} @ {a}.mT",
    "ops.matmul(ops.permute({a}, [*range({r} - 2), -1, -2]), {b})": "{a}.mT @ {b}",
    "ops.set(ops.sum(ops.permute({a}, [0, 2, 1]) @ {b}, [0]))": "({a}.permute(0, 2, 1) @ {b}).sum(0)",
    "ops.linear({a}, {b})": "F.linear({a}, {b})",
    "ops.linear({a}, {b}, ops.sum({b}, [1]))": "F.linear({a}, {b}, {b}.sum(1))",
}
MOVES = {
    "ops.permute({a}, {p})": "{a}.permute({p})",
    "ops.reshape({a}, [-1, {a}.size(-1)])": "{a}.reshape(-1, {a}.size(-1))",
    "ops.reshape({a}, [{a}.size(0), -1])": "{a}.reshape({a}.size(0), -1)",
    "ops.reshape({a}, [2, -1, {a}.size(-1)])": "{a}.reshape(2, -1, {a}.size(-1))",
    "ops.reshape({a}, [{a}.size(0), -1, 2])": "{a}.reshape({a}.size(0), -1, 2)",
    "ops.reshape({a}, [{a}.size(-1), -1])": "{a}.reshape({a}.size(-1), -1)",
    "ops.broadcast({a}, [n == {d} for n in range({r} + 1)])": "{a}.unsqueeze({d})",
    "ops.expand({a}, [4, *[-1] * {r}])": "{a}.expand(4, *{a}.shape)",
    "ops.cat([{a}, {b}], {d})": "torch.cat([{a}, {b}], {d})",
    "ops.pad({a}, [{k}, 4 - {k}])": "F.pad({a}, [{k}, 4 - {k}])",
    "ops.pad({a}, [0, 0, -{k}, {k}])": "F.pad({a}, [0, 0, -{k}, {k}])",
    "ops.slice({a}, [{k} - 1] + [0] * ({r} - 1), [999] * {r}, [{k}] + [1] * ({r} - 1))": "{a}[{k} - 1 :: {k}]",
    "ops.select({a}, -{k}, {d})": "{a}.select({d}, -{k})",
}
INDEXING = {
    "ops.index_select({a}, ids, {d})": "{a}.index_select({d}, ids)",
    "ops.gather({a}, ops.cast({b} > 0, torch.int64), {d})": "{a}.gather({d}, ({b} > 0).long())",
    "ops.scatter({a}, ops.cast({b} > 0, torch.int64), 3, {d})": "{a}.scatter({d}, ({b} > 0).long(), 3)",
    "ops.index_put_accumulate({a}, ids, ops.index_select({a}, ids, 0))": "{a}.index_add(0, ids, {a}[ids])",
    "ops.embedding_fwd(ids, {a})": "F.embedding(ids, {a})",
}
IN_TORCH = ARITHMETIC | REDUCTIONS | PRODUCTS | MOVES | INDEXING
SHAPES = ("n, m", "m, n", "n, m", "m,", "n, n", "4, n, m", "2, n, m", "n, 1", "3, m")
SIZES = ((4, 8), (8, 8), (12, 4), (16, 24), (8, 4))


def meshes(ranks):
    everyone = torch.arange(ranks)
    grid = everyone.view(-1, 2 - ranks % 2)
    found = [everyone, grid, everyone.roll(1), grid.T, everyone[-1:], everyone[: -(-ranks // 2)], grid.flip(0)[None]]
    return [mesh.tolist() for mesh in found]


@dataclass(frozen=True)
class Place:
    """Each cut takes what is left of `dim` as [outer, ranks along `axis` of the mesh, rest], and divides the middle."""

    mesh: list
    cuts: tuple  # Of (dim, outer, axis).

    def annotate(self, tensor):
        mesh = DeviceMesh(torch.tensor(self.mesh))
        tensor.set_device_mesh(mesh)
        for number, (dim, outer, axis) in enumerate(self.cuts):
            tensor.outer_split(dim + 2 * number, outer)
            tensor.outer_split(dim + 2 * number + 1, mesh.shape[axis])
            tensor.axis(dim + 2 * number + 1).parallelize(ParallelType(axis))
        return tensor

    def absolute(self):
        """The cuts, with `outer` counted from the start of the dimension."""
        before, sizes = {}, torch.tensor(self.mesh).shape
        for dim, outer, axis in self.cuts:
            yield dim, before.get(dim, 1) * outer, axis
            before[dim] = before.get(dim, 1) * outer * sizes[axis]


def part(whole, mesh, cuts, rank):
    """What a rank holds; one outside the mesh gets the first rank's."""
    mesh = torch.tensor(mesh)
    coordinates = ((mesh == rank).nonzero().tolist() or [[0] * mesh.dim()])[0]
    for dim, outer, axis in sorted(cuts, reverse=True):
        whole = whole.unflatten(dim, (outer, mesh.shape[axis], -1)).select(dim + 1, coordinates[axis])
        whole = whole.flatten(dim, dim + 1)
    return whole


@dataclass(frozen=True)
class Program:
    """Steps that eager refuses are left out, and so are cuts that do not divide their dimension."""

    steps: list
    inputs: list
    sizes: list
    mesh: int
    dtype: torch.dtype
    symbolic: bool
    special: bool
    updates: bool

    def arguments(self, n, m):
        torch.manual_seed(n * m)
        tensors = [(torch.randint(-4, 5, eval(shape, {"n": n, "m": m}))).to(self.dtype) for shape, _ in self.inputs]
        for x in tensors if self.special and self.dtype.is_floating_point else ():
            x.view(-1)[torch.randint(x.numel(), ())] = torch.nan
        return {"ids": torch.randint(2, (4,)), **{f"x{n}": x for n, x in enumerate(tensors)}}

    def _place(self, wish, examples, ranks):
        if wish is None:
            return None
        other, dims, backwards = wish
        mesh = meshes(ranks)[self.mesh if other is None else other]
        sizes, cuts, rank = torch.tensor(mesh).shape, [], examples[0].dim()
        for axis, (dim, outer) in zip(range(-len(sizes), 0)[:: -1 if backwards else 1], dims):
            if dim is not None and rank:
                taken = math.prod(o * sizes[a] for d, o, a in [*cuts, (dim % rank, outer, axis)] if d == dim % rank)
                cuts += [(dim % rank, outer, axis)] * all(x.shape[dim % rank] % taken == 0 for x in examples)
        return Place(mesh, tuple(sorted(cuts, key=lambda cut: cut[0])))

    def built(self, ranks):
        """The fusion's lines, each named value at each of the sizes, and the places of those that have one."""
        scopes = [self.arguments(*sizes) for sizes in self.sizes]
        names, lines = list(scopes[0])[1:], {}
        wishes = dict(zip(names, (wish for _, wish in self.inputs))) | {"ids": self.steps[-1][-1]}
        for template, a, b, d, e, k, wish in self.steps:
            for other in range(3):
                first, second = (names[-1 - n % len(names)] for n in (a, b + other))
                if not (r := scopes[0][first].dim()) or not scopes[0][second].dim():
                    continue
                order = [{d % r: e % r, e % r: d % r}.get(n, n) for n in range(r)]
                words = {"a": first, "b": second, "r": r, "d": d % r, "e": e % r, "k": k, "p": order}
                if results := self._results(template, words, scopes):
                    names.append(name := f"v{len(lines)}")
                    lines[name], wishes[name] = template.format(**words), wish
                    scopes = [scope | {name: result} for scope, result in zip(scopes, results)]
                    break
        places = {name: self._place(wish, [scope[name] for scope in scopes], ranks) for name, wish in wishes.items()}
        return lines, scopes, {name: place for name, place in places.items() if place}

    def _results(self, template, words, scopes):
        if template in PRODUCTS and (not self.dtype.is_floating_point or words["r"] < 2):
            return None
        try:
            results = [eval(IN_TORCH[template].format(**words), {"torch": torch, "F": F, **x}) for x in scopes]
        except (RuntimeError, IndexError):
            return None
        # Sums of small integers are exact in any order, so that no comparison can fall the other way.
        small = all(0 < x.numel() <= 8000 and x.dim() < 5 and x.nan_to_num().abs().max() < 2**20 for x in results)
        return results if small else None


def _strategy():
    cut = st.tuples(st.sampled_from([0, -1, 1, None]), st.sampled_from([1, 1, 1, 2]))
    wish = st.tuples(st.sampled_from([None] * 28 + list(range(7))), st.tuples(cut, cut, cut), st.booleans())
    kinds = [ARITHMETIC, ARITHMETIC, REDUCTIONS, REDUCTIONS, *[PRODUCTS] * 3, MOVES, MOVES, INDEXING]
    template = st.sampled_from([template for kind in kinds for template in kind])
    earlier, dim = st.sampled_from([0, 0, 0, 1, 1, 2, 3]), st.sampled_from([0, -1, 1])
    return st.builds(
        Program,
        st.lists(
            st.tuples(template, earlier, earlier, dim, dim, st.integers(1, 3), st.none() | wish),
            min_size=5,
            max_size=12,
        ),
        st.lists(st.tuples(st.sampled_from(SHAPES), wish), min_size=2, max_size=3),
        st.lists(st.sampled_from(SIZES), min_size=1, max_size=2, unique=True),
        st.sampled_from([0, 1, 1, 2, 3, 6]),
        st.sampled_from([torch.float32, torch.float64, torch.int64]),
        *[st.booleans()] * 3,
    )


def _fusion(program, lines, wholes, places):
    """Gives it with the names of its outputs, and of the value that the first tensor is overwritten with."""
    with FusionDefinition() as fd:
        scope = {"ops": fd.ops, "torch": torch}
        for name, x in wholes.items():
            sizes = [-1 if program.symbolic and size > 1 else size for size in x.shape]
            scope[name] = eval(lines[name], scope) if name in lines else fd.define_tensor(sizes, dtype=x.dtype)
            if name in places:
                places[name].annotate(scope[name])
        used = " ".join(lines.values())
        outputs = [name for name in lines if name not in used or name == "v2"]
        for name in outputs:
            fd.add_output(scope[name])
        like = [name for name in lines if program.updates and wholes[name].shape == wholes["x0"].shape]
        for name in like[-1:]:
            fd.add_output(fd.ops.set(scope[name]), alias_input=scope["x0"])
    return fd, outputs, next(iter(like[-1:]), "x0")


def _assert_part(got, whole, sharding, place, rank):
    """Without a `place`, the fusion says how its output lies."""
    mesh = (
        place.mesh
        if place
        else torch.tensor(sharding.mesh.ranks).view(sharding.mesh.shape)
        if sharding.mesh
        else [rank]
    )
    mesh = torch.as_tensor(mesh).tolist()
    if rank not in torch.tensor(mesh):
        assert got.numel() == 0, f"it is {got}, on a rank outside its mesh"
        return
    if place:
        choices = [[cut] for cut in place.absolute()]
    else:
        # An `outer` that is a formula in the fusion's own symbols may be any number here.
        shards = [(axis, x) for axis, x in enumerate(sharding.shards, -len(sharding.shards)) if x]
        outers = [[x.outer] if isinstance(x.outer, int) else range(2, whole.shape[x.dim] + 1) for _, x in shards]
        choices = [[(x.dim, outer, axis) for outer in some] for (axis, x), some in zip(shards, outers)]
    close, error = TOLERANCE.get(whole.dtype, 0), None
    scale = max(1, float(whole.nan_to_num().abs().max()))
    for cuts in itertools.product(*choices):
        try:
            want = part(whole, mesh, cuts, rank)
            return torch.testing.assert_close(got.cpu(), want, rtol=close, atol=close * scale, equal_nan=True)
        except (AssertionError, RuntimeError) as found:
            error = found if isinstance(found, AssertionError) else error or found
    raise error


def check(program, lines, scopes, places):
    """Gives this rank's complaints. A wrong result does not keep it from the collectives that follow."""
    world, complaints, fd = distfuse.init(), [], None
    for executor, (number, wholes) in itertools.product((KERNELS, "reference"), enumerate(scopes)):
        if fd is None or not program.symbolic or program.updates:
            fd, outputs, new = _fusion(program, lines, wholes, places)
        inputs = {}
        for name, x in ((name, x) for name, x in wholes.items() if name not in lines):
            x = part(x, places[name].mesh, places[name].absolute(), world.rank) if name in places else x
            inputs[name] = x.to(world.device, copy=True).contiguous()
            if x.dim() > 1 and len(lines) % 2:
                inputs[name] = inputs[name].mT.contiguous().mT
        with mock.patch.dict(os.environ, DISTFUSE_EXECUTOR=executor):
            results = fd.execute(list(inputs.values()), device=world.device)
        checks = list(zip(outputs, results, fd.fec.get_output_shardings(), map(places.get, outputs), strict=True))
        checks += [(new, inputs["x0"], None, places["x0"])] * (world.rank in torch.tensor(places["x0"].mesh))
        for name, got, sharding, place in checks:
            try:
                _assert_part(got, wholes[name], sharding, place, world.rank)
            except AssertionError as error:
                where = f"{name} on rank {world.rank}, with {executor} at {program.sizes[number]}"
                complaints.append(f"{where}: {hunting.describe(error)}")
    return complaints


def items(count, seed):
    """Yields (key, description, check), where the check gives the complaints of all ranks."""
    ranks = distfuse.init().size
    for program in {repr(x.inputs): x for x in drawn(_strategy(), count, seed)}.values():
        lines, scopes, places = program.built(ranks)
        inputs = [f"{name}: {[list(scope[name].shape) for scope in scopes]}" for name in scopes[0] if name not in lines]
        facts = f"{program.dtype} symbolic={program.symbolic} special={program.special} updates={program.updates}"
        steps = [*inputs, *(f"{name} = {code}" for name, code in lines.items())]
        text = "\n".join([facts, *(f"{step}  # {places.get(name, '')}" for name, step in zip(scopes[0], steps))])

        def everyones(arguments=(program, lines, scopes, places)):
            try:
                complaints = check(*arguments)
            except Exception as error:  # If other ranks are in a collective now, the job's watch ends them all.
                complaints = [hunting.describe(error)]
                traceback.print_exc()
            dist.all_gather_object(gathered := [None] * ranks, complaints)
            return [complaint for some in gathered for complaint in some]

        if lines:
            yield f"shardings-on-{ranks} {hashlib.sha256(text.encode()).hexdigest()[:16]}", text, everyones


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1000, help="distinct programs")
    hunting.add_options(parser, jobs=False)
    options, world = parser.parse_args(), distfuse.init()
    deadline = options.started + options.seconds
    tally = hunting.Tally(options.log) if world.rank == 0 else None
    with hunting.cache_for(options) as cache:
        hunting.prepare(cache)
        for key, text, run in (item for n in itertools.count() for item in items(BATCH, f"{options.seed} {n}")):
            if tally:
                over = tally.counts.total() >= options.count or time.monotonic() > deadline
                orders = ["stop" if over else "skip" if key in tally.done else "run"]
            dist.broadcast_object_list(orders := orders if tally else [None])
            if orders == ["stop"]:
                break
            if orders == ["run"]:
                if tally:
                    tally.write(key, hunting.FAILED, f"the job ended\n{text}")  # Unless a later line says otherwise.
                complaints = run()
                if tally:
                    tally.add(key, *((hunting.FAILED, f"{complaints[0]}\n{text}") if complaints else ("agreed",)))
    if tally:
        print(dict(tally.counts))
    return bool(tally and tally.counts[hunting.FAILED])


if __name__ == "__main__":
    sys.exit(main())
