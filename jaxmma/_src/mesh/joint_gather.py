"""One all-gather for several arguments of a call on Auto axes, such as codes and their scales.

XLA would combine the arrays' own gathers into the like. But it analyses the whole program again for
each that it makes, which would be a fifth of an unrolled model's compile time.
"""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jaxmma._src.mesh.layout import Split, fitted, merge, names, shards, unused
from jaxmma._src.mesh.partition import Partition

ArraySplits = tuple[Split, ...]  # One for each axis.
_LEAST_BYTES = 2**23  # Smaller gathers gain from XLA's combining those of several products.


class JointGathers:
    """Takes a call's arguments from the layouts that they `have` to those that are `needed`.

    Exclusive arrays of bytes that have the same factors and layout share a gather. XLA moves the
    others: it gathers an array once for all the calls that read it, but never merges equal gathers.

    Attributes:
      asked: The layout in which XLA is to hand over each argument.
    """

    def __init__(
        self,
        partition: Partition,
        types: Sequence[jax.ShapeDtypeStruct],
        have: Sequence[ArraySplits],
        needed: Sequence[ArraySplits],
    ) -> None:
        alike = collections.defaultdict(list)
        for i in partition.exclusive:
            x = types[i]
            if x.dtype == np.uint8 and (surplus := _surplus(x.shape, have[i], needed[i])):
                alike[partition.args[i], surplus].append(i)
        self.asked, self._gathers = list(needed), []
        for (_, surplus), own in alike.items():
            size = sum(types[i].size // shards(sum(needed[i], ())) for i in own)
            if len(own) > 1 and size >= _LEAST_BYTES:
                self._gathers.append((own, surplus))
                for i in own:
                    self.asked[i] = have[i]

    def run(self, args: Sequence[jax.Array]) -> list[jax.Array]:
        """From a device's shards as they were `asked` for, to its shards as they are needed."""
        args = list(args)
        for own, surplus in self._gathers:
            stacks = _gather_p.bind(*(args[i] for i in own), across=sum(surplus, ()))
            axes = [(axis, len(surplus) + axis) for axis in range(len(surplus))]
            for i, stack in zip(own, stacks, strict=True):
                args[i] = merge(stack.reshape(*map(shards, surplus), *args[i].shape), axes)
        return args


def _surplus(shape: Sequence[int], have: ArraySplits, needed: ArraySplits) -> ArraySplits | None:
    """The mesh axes to gather each axis along, if even shards need that and nothing else."""
    surplus, taken = [], list[Split]()
    for size, split, wanted in zip(shape, have, needed, strict=True):
        if split[: len(wanted)] != wanted or fitted(unused(split, taken), size) != split:
            return None
        surplus.append(split[len(wanted) :])
        taken.append(split)
    return tuple(surplus) if any(surplus) else None


def _types(*arrays: Any, across: Split) -> list[Any]:
    return [x.update(shape=(shards(across) * x.shape[0], *x.shape[1:])) for x in arrays]


def _lower(ctx: mlir.LoweringRuleContext, *arrays: Any, across: Split) -> Any:
    """Along axis 0. JAX emits a gather for each array, and any of them can serve them all."""
    gather = functools.partial(lax.all_gather, axis_name=names(across), tiled=True)
    apart: Any = mlir.lower_fun(lambda *arrays: gather(arrays))(ctx, *arrays)
    first = apart[0].owner
    if first.name != "stablehlo.all_gather":
        return apart
    attributes = {name: first.attributes[name] for name in first.attributes}
    joint = ir.Operation.create(first.name, [x.type for x in apart], list(arrays), attributes)
    for x in apart:
        x.owner.erase()
    return joint.results


_gather_p: Any = Primitive("jaxmma_joint_gather")
_gather_p.multiple_results = True
_gather_p.def_abstract_eval(_types)
mlir.register_lowering(_gather_p, _lower)
