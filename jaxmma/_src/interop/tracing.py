"""Traces a function whose arguments hold quantized leaves, and leaves that are not arrays."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmma._src.core.array import QuantizedArray
from jaxmma._src.core.checks import Packed
from jaxmma._src.core.filters import Selector
from jaxmma._src.interop import jaxprs, weights
from jaxmma._src.interop.control_flow import Value
from jaxmma._src.interop.rewrite import Frame, Rewrite
from jaxmma._src.interop.uses import Use
from jaxmma._src.interop.weights import Quantized, Weight
from jaxmma._src.mesh import explicit

Arguments = tuple[Sequence[Any], Mapping[str, Any]]


def is_quantized(leaf: object) -> bool:
    return isinstance(leaf, Quantized)


def _is_array(leaf: object) -> bool:
    if isinstance(leaf, (Packed, jax.core.Tracer, jax.ShapeDtypeStruct, jax.Array, jax.Ref)):
        return True
    return isinstance(leaf, (np.ndarray, np.generic)) and leaf.dtype.kind not in "OSUMm"


@jax.tree_util.register_static
class Skeleton:
    """A tree without its arrays. Equal skeletons can share a trace."""

    def __init__(self, structure: Any, others: Sequence[object]) -> None:
        self._structure, self._others = structure, tuple(others)
        self._key: object = structure, self._others, tuple(map(type, others))
        try:
            self._hash = hash(self._key)
        except TypeError:  # Such a leaf may change between calls, so it equals no other.
            self._key = object()
            self._hash = hash(self._key)

    @staticmethod
    def split(
        tree: Any, is_leaf: Callable[[Any], bool] | None = None
    ) -> tuple[list[Any], Skeleton]:
        leaves, structure = jax.tree.flatten(tree, is_leaf)
        others = [None if _is_array(leaf) else leaf for leaf in leaves]
        arrays = [leaf for leaf, other in zip(leaves, others, strict=True) if other is None]
        return arrays, Skeleton(structure, others)

    def join(self, arrays: Sequence[Any]) -> Any:
        remaining = iter(arrays)
        leaves = [next(remaining) if other is None else other for other in self._others]
        return self._structure.unflatten(leaves)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Skeleton) and self._key == other._key

    def __hash__(self) -> int:
        return self._hash


@dataclasses.dataclass(frozen=True)
class Leaf:
    """An array among the arguments. Its place in their list is the number that a `Use` gives."""

    path: str
    shape: tuple[int, ...]
    format: str | None


@dataclasses.dataclass(frozen=True)
class Analysis:
    leaves: Sequence[Leaf]
    uses: Sequence[Use]

    @staticmethod
    def of(arguments: Arguments, numbers: Collection[int], uses: Sequence[Use]) -> Analysis:
        leaves = []
        for path, _, leaf in named_leaves(arguments, numbers):
            stored = getattr(leaf, "array", leaf).format.name if is_quantized(leaf) else None
            leaves.append(Leaf(path, tuple(leaf.shape), stored))
        return Analysis(leaves, uses)


def variables(tree: Any) -> list[Any]:
    """The Flax NNX variables in a tree. A function may change them in place."""
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return []
    leaves = jax.tree.leaves(tree, lambda node: isinstance(node, (Packed, nnx.Variable)))
    return [leaf for leaf in leaves if isinstance(leaf, nnx.Variable)]


def _state(arguments: Arguments) -> list[int]:
    """The numbers of the variables that may change, such as random counts and caches."""
    return [
        number
        for number, variable in enumerate(variables(arguments))
        if not isinstance(variable, sys.modules["flax.nnx"].Param)
        and not is_quantized(variable.get_raw_value())
    ]


def named_leaves(arguments: Arguments, numbers: Collection[int]) -> list[tuple[str, bool, Any]]:
    """Each array's dotted path, whether it is in one of the numbered arguments, and the array.

    A path starts with its argument's number or keyword, unless that alone holds the parameters.
    """
    found = []
    for keys, leaf in jax.tree.leaves_with_path(arguments, is_quantized):
        if not _is_array(leaf):
            continue
        kind, argument, *inner = keys
        is_parameter = kind.idx == 0 and argument.idx in numbers
        if len(inner) > 1 and inner[-1] == jax.tree_util.GetAttrKey("value"):
            inner.pop()  # An NNX variable, or a Linen box, stands for its value.
        named = inner if inner and is_parameter and len(numbers) == 1 else [argument, *inner]
        path = jax.tree_util.keystr(tuple(named), simple=True, separator=".")
        found.append((path, is_parameter, leaf))
    return found


@jax.jit
def _decoded(leaf: Quantized) -> jax.Array:
    return weights.decoded(Weight.of(leaf, 0, None))


def _stand_in(leaf: Quantized) -> jax.core.ShapedArray:
    """What `fn` sees. A bare array has a weak type, so that it widens nothing that it meets."""
    if explicit.mesh_of(leaf).empty:
        type = jax.core.ShapedArray(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype))
    else:  # Only decoding tells how the values are laid out, and it is slow to trace.
        type = _decoded.trace(leaf).jaxpr.out_avals[0]
    result: jax.core.ShapedArray = type.update(weak_type=isinstance(leaf, QuantizedArray))
    return result


def _operands(
    arguments: Arguments, numbers: Collection[int], select: Selector | None
) -> tuple[list[Any], list[Value]]:
    """For each array, what `fn` sees and what the rewrite holds.

    Quantized leaves of one type, such as those of a model's layers, are checked and described once.
    """
    args, kwargs = arguments
    found = [
        (leaf, number in numbers)
        for number, argument in enumerate((*args, kwargs))
        for leaf in jax.tree.leaves(argument, is_quantized)
        if _is_array(leaf)
    ]
    paths = [path for path, _, _ in named_leaves(arguments, numbers)] if select else []
    known: dict[Hashable, tuple[jax.core.ShapedArray, Weight]] = {}
    seen: list[Any] = []
    held: list[Value] = []
    for number, (leaf, is_parameter) in enumerate(found):
        is_packed = is_quantized(leaf)
        if not is_packed and not (is_parameter and _is_float(leaf)):
            seen.append(leaf)
            held.append(leaf)
            continue
        selected = None if select is None else bool(select(paths[number], leaf))
        if not is_packed:
            seen.append(leaf)
            held.append(Weight.of(leaf, number, selected))
            continue
        key = weights.type_of(leaf)
        if (alike := known.get(key)) is None:
            alike = known[key] = _stand_in(leaf), Weight.of(leaf, number, selected)
        seen.append(alike[0])
        held.append(alike[1].holding(leaf, number, selected))
    return seen, held


def _is_float(leaf: Any) -> bool:
    return not isinstance(leaf, jax.Ref) and jnp.issubdtype(leaf.dtype, jnp.floating)


def run(
    fn: Callable[..., Any],
    arguments: Arguments,
    numbers: Collection[int],
    select: Selector | None,
    rewrite: Rewrite,
) -> tuple[Any, dict[int, Any], list[Use]]:
    """Calls `fn` with its products rewritten. Call it under `jit`, or another trace.

    Args:
      numbers: Those of the arguments that hold the parameters. A quantized leaf is a weight
        wherever it is.

    Returns:
      The result, the new values of the `variables` that it changed, and the uses of its weights.
    """
    arrays, skeleton = Skeleton.split(arguments, is_quantized)
    stand_ins, operands = _operands(arguments, numbers, select)
    state = _state(arguments)
    shapes: list[Skeleton] = []

    def flat(arrays: list[jax.Array]) -> list[jax.Array]:
        args, kwargs = own = skeleton.join(arrays)
        held = variables(own) if state else []
        before = {i: held[i].get_raw_value() for i in state}
        result = fn(*args, **kwargs)
        after = {i: held[i].get_raw_value() for i in state}
        changed = {i: value for i, value in after.items() if value is not before[i]}
        results, shape = Skeleton.split((result, changed))
        shapes.append(shape)
        return results

    flat.__name__ = getattr(fn, "__name__", type(fn).__name__)
    try:
        jaxpr = jax.make_jaxpr(flat)(stand_ins)
    except (TypeError, AttributeError) as error:
        if "Quantized" in str(error):
            error.add_note(
                "fn sees a quantized leaf as floats only if it is among its arguments. Pass it as "
                "one, in place of closing over it."
            )
        raise

    if rewrite.observe:
        operands = [
            value.replace(corner=jnp.zeros(leaf.ndim, jnp.int32))
            if isinstance(value, Weight)
            else value
            for value, leaf in zip(operands, arrays, strict=True)
        ]
    frame = Frame(rewrite, jaxpr, operands)
    outputs = zip(frame.run(), frame.jaxpr.outvars, jaxprs.returned_arguments(jaxpr), strict=True)
    results = [
        frame.array(value, atom, "the result") if number is None else arrays[number]
        for value, atom, number in outputs
    ]
    result, changed = shapes[0].join(results)
    return result, changed, frame.uses


def analyze(
    fn: Callable[..., Any],
    arguments: Arguments,
    numbers: Collection[int],
    select: Selector | None,
    rewrite: Rewrite,
) -> Analysis:
    """Finds how `fn` uses its weights, and computes nothing. The arrays may be abstract."""
    arrays, skeleton = Skeleton.split(arguments)
    found = []

    def trace(arrays: list[jax.Array]) -> None:
        own = skeleton.join(arrays)
        found.append(Analysis.of(own, numbers, run(fn, own, numbers, select, rewrite)[2]))

    jax.eval_shape(trace, arrays)
    return found[0]
