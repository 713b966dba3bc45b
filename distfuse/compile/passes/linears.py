"""Linears that share an input become one matrix product, forward and backward."""

from collections.abc import Mapping

from distfuse.compile import ops, tensors
from distfuse.compile.extents import Extent
from distfuse.compile.ir import Graph, Value, rebuild
from distfuse.compile.passes.thin import is_thin
from distfuse.compile.tensors import dense_strides
from distfuse.compile.weights import is_weight

Group = tuple[Value, ...]


def merge_linears(graph: Graph, notes: list[str]) -> Graph:
    """`x W1ᵀ, x W2ᵀ` become slices of `x [W1; W2]ᵀ`, and `g1 W1 + g2 W2` becomes `[g1, g2] [W1; W2]`."""
    users = graph.users()
    by_input: dict[Value, list[Value]] = {}
    for value in graph.values:
        if value.op == "matmul" and _transposed(value.args[1]) and _weight(_transposed(value.args[1])):
            by_input.setdefault(value.args[0], []).append(value)

    forward: dict[Value, Group] = {}
    backward: dict[Value, Group] = {}
    taken: set[Value | None] = set()
    for found in by_input.values():
        # One more column, such as a shared expert's gate, would leave every row of the result unaligned.
        products = tuple(product for product in found if not is_thin(product) and product.shape[1] != 1)
        matrices = [product.args[1].args[0] for product in products]
        weights = [_weight(matrix) for matrix in matrices]
        if len(products) < 2:
            continue
        if obstacle := _obstacle(weights, taken):  # type: ignore[arg-type]
            notes.append(
                f"{len(products)} linears that share an input stay apart, as {obstacle} ({products[0].origin})"
            )
            continue
        taken.update(weights)
        forward.update(dict.fromkeys(products, products))
        if terms := _summed_gradients(matrices, users):
            backward.update(dict.fromkeys(terms, terms))
        elif all(_products_with(matrix, users) for matrix in matrices):
            notes.append(f"merged linears' gradients stay apart, as they are not just summed ({products[0].origin})")

    merged: dict[Group, Value] = {}
    absent: set[Value] = set()

    def replace(value: Value, new: Mapping[Value, Value]) -> Value | None:
        if group := forward.get(value):
            if group not in merged:
                stacked = _stacked([product.args[1].args[0] for product in group])
                merged[group] = ops.matmul(new[value.args[0]], tensors.transpose(stacked))
            start: Extent = sum((product.shape[1] for product in group[: group.index(value)]), 0)  # type: ignore[assignment]
            return tensors.narrow(merged[group], 1, start, value.shape[1])
        if group := backward.get(value):
            if value is max(group, key=lambda term: term.serial):
                gradients = ops.cat(*(new[term.args[0]] for term in group), dim=1)
                return ops.matmul(gradients, _stacked([term.args[1] for term in group]))
            absent.add(value)  # The last term stands for them all.
        elif value.args and absent.issuperset(value.args):
            absent.add(value)
        elif absent.intersection(value.args):
            return next(new[arg] for arg in value.args if arg not in absent)
        return None

    return rebuild(graph, replace)


def _transposed(value: Value) -> Value | None:
    return value.args[0] if value.op == "permute" and value.rank == 2 else None


def _weight(matrix: Value | None) -> Value | None:
    """The parameter, or the dequantized one, that a matrix is or is a cast of."""
    weight = matrix.args[0] if matrix and matrix.op == "cast" else matrix
    return weight if weight and is_weight(weight) else None


def _obstacle(weights: list[Value], taken: set[Value | None]) -> str | None:
    if any(dequantized := [weight.op == "dequantize" for weight in weights]):
        return None if all(dequantized) else "only some of their weights are quantized"
    if any(weight.attrs["role"] != "weight" for weight in weights):
        return "their weights cannot be moved side by side: only those of an unsharded module under distfuse.jit can"
    if any(weight.attrs["strides"] != dense_strides(weight.shape) for weight in weights):
        return "a weight is not contiguous"
    if len({weight.dtype for weight in weights}) > 1:
        return "their weights differ in dtype"
    if taken.intersection(weights):
        return "one of their weights already lies beside others"
    return None


def _stacked(matrices: list[Value]) -> Value:
    if _weight(matrices[0]).op == "dequantize":  # type: ignore[union-attr]
        return ops.cat(*matrices, dim=0)
    return tensors.to(ops.pack(*map(_weight, matrices)), matrices[0].dtype)  # type: ignore[arg-type]


def _products_with(matrix: Value, users: Mapping[Value, list[Value]]) -> list[Value]:
    return [user for user in users[matrix] if user.op == "matmul" and user.args[1] is matrix]


def _summed_gradients(matrices: list[Value], users: Mapping[Value, list[Value]]) -> Group | None:
    """One product with each matrix, if they are all terms of one sum and of nothing else."""
    found = [_products_with(matrix, users) for matrix in matrices]
    if any(len(products) != 1 for products in found):
        return None
    terms = tuple(products[0] for products in found)
    totals = {_total(term, users) for term in terms}
    return terms if len(totals) == 1 and len({term.shape for term in terms}) == 1 else None


def _total(term: Value, users: Mapping[Value, list[Value]]) -> Value:
    while len(users[term]) == 1 and users[term][0] is not term and users[term][0].op in ("add", "reshape", "cast"):
        if not users[term][0].dtype.is_floating_point:  # Truncating each term is not truncating their sum.
            break
        term = users[term][0]
    return term
