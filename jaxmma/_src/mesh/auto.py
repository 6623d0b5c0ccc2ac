"""The lowering of a `Partition` on Auto axes, where XLA picks layouts and then calls back.

XLA describes a layout as an array of device numbers. A program need not have one mesh, or any,
so this recovers mesh axes from those arrays, and names each by its stride.
"""

import hashlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import custom_partitioning as partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.interpreters import mlir

from jaxmma._src.mesh import callbacks, internals
from jaxmma._src.mesh.joint_gather import ArraySplits, JointGathers
from jaxmma._src.mesh.layout import Layout, MeshAxis, Split, names, shards
from jaxmma._src.mesh.partition import Factors, Partition


def applies(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether XLA has devices to split an operation over."""
    return _free_count(internals.device_axes(ctx)) > 1


def obstacle() -> str | None:
    """What keeps `lower` from working, and what to do about it; or None."""
    gathers = "on Auto mesh axes, each device gathers the operands and does all the work"
    if not getattr(jax.config, "jax_use_shardy_partitioner", True):
        return f"{gathers}; turn jax_use_shardy_partitioner on"
    if missing := internals.missing_for_auto_axes():
        return (
            f"jax {jax.__version__} has no {missing[0]}, so {gathers}; use Explicit axes or "
            "shard_map, or upgrade jaxmma"
        )
    return None


def _free_count(devices: Sequence[internals.DeviceAxis]) -> int:
    return math.prod(axis.size for axis in devices if not axis.manual)


def lower(
    ctx: mlir.LoweringRuleContext,
    partition: Partition,
    label: str,
    device: jax.sharding.AbstractDevice | None,
    *values: Any,
) -> Any:
    """Each device's share is lowered later, as XLA compiles, and for `device`.

    `label` tells the call from every other that has the same shapes and could lower otherwise.
    """
    devices = internals.device_axes(ctx)
    # Inside a partly manual shard_map, XLA numbers the devices of a group as the first result
    # lies on them. A scalar in that place makes it the order of the mesh.
    anchors = int(any(axis.manual for axis in devices))
    factors = [*[()] * anchors, *partition.results]
    results: list[Any] = [*[jax.ShapeDtypeStruct((), jnp.int32)] * anchors, *ctx.avals_out]

    def zeros(types: Sequence[Any]) -> tuple[jax.Array, ...]:
        return tuple(jnp.zeros(x.shape, x.dtype) for x in types)

    def place(_: Any, arg_types: Any, result_types: Any) -> Any:
        types = (*arg_types, *result_types[anchors:])
        grid = _Grid(devices, [types[index] for index in partition.leaders])
        before, after = partition.choose(partition.wishes(grid.layouts))
        needed = [tuple(before[factor] for factor in own) for own in partition.args]
        have = list(map(grid.splits_of, arg_types))
        gathers = JointGathers(partition, arg_types, have, needed)

        def run(*args: jax.Array) -> Any:
            no_axes = jax.sharding.AbstractMesh((), (), abstract_device=device)
            with jax.sharding.use_abstract_mesh(no_axes):
                shares = partition.run(before, after, *gathers.run(args))
                return *zeros(results[:anchors]), *shares

        outputs = tuple(grid.sharding([after[factor] for factor in own]) for own in factors)
        return grid.mesh, run, outputs, tuple(map(grid.sharding, gathers.asked))

    # On several devices, JAX traces this function only for the types of its results.
    function: Any = partitioning.custom_partitioning(lambda *_: zeros(results))
    rule = _rule(partition, factors, [*ctx.avals_in, *results])
    function.def_partition(place, decode_shardings=False, sharding_rule=rule)

    identity = f"{label} {devices} {ctx.avals_in} {ctx.avals_out}"
    digest = hashlib.sha256(identity.encode()).hexdigest()[:32]

    def call(*args: jax.Array) -> Any:
        # The persistent cache's key has this, and nothing of what the callback will emit.
        with set_xla_metadata(**{callbacks.DIGEST: digest}):
            return function(*args)[anchors:]

    lowered = mlir.lower_fun(call)(internals.with_devices(ctx, _free_count(devices)), *values)
    callbacks.keep_answers(ctx, lowered[0], digest)
    return lowered


def _rule(partition: Partition, result_factors: Sequence[Factors], types: Sequence[Any]) -> Any:
    """Each axis is its factor, which counts whole blocks, and a rest that it shares with none."""
    sizes: dict[str, int] = {}
    fresh = (f"rest{number}" for number in itertools.count())
    alone: set[str] = set()

    def axis(factor: Any, size: int) -> Any:
        count = 1 if factor is None else math.gcd(*partition.sizes[factor])
        parts = {f"factor{factor}".replace("-", "_"): count, next(fresh): size // count}
        parts = {name: n for name, n in parts.items() if n > 1} or {next(fresh): 1}
        sizes.update(parts)
        if len(parts) > 1:
            return partitioning.CompoundFactor(*parts)
        alone.update(parts)
        return next(iter(parts))

    arrays = [
        partitioning.ArrayMapping(*map(axis, own, x.shape))
        for own, x in zip((*partition.args, *result_factors), types, strict=True)
    ]
    args, results = arrays[: len(partition.args)], arrays[len(partition.args) :]
    hidden: dict[str, Any] = {name: size for name, size in sizes.items() if name not in alone}
    return partitioning.SdyShardingRule(tuple(args), tuple(results), **hidden)


class _Run(NamedTuple):
    stride: int
    size: int


def _runs(line: Sequence[int]) -> Iterator[_Run]:
    """Reads device numbers as the digits of a counter, the minor one first."""
    while len(line) > 1 and line[0] == 0:
        size = next((i for i, device in enumerate(line) if device != i * line[1]), len(line))
        yield _Run(line[1], size)
        line = line[::size]


def _tiling(x: jax.ShapeDtypeStruct) -> list[list[_Run]]:
    """The runs along each axis of an array."""
    sharding = internals.to_hlo(x)
    if not sharding.is_tiled():
        return [[] for _ in x.shape]
    devices = np.reshape(sharding.tile_assignment_devices(), sharding.tile_assignment_dimensions())
    lines = (np.moveaxis(devices, axis, -1).flat[: devices.shape[axis]] for axis in range(x.ndim))
    return [list(_runs(line.tolist())) for line in lines]


class _Grid:
    """A mesh of the devices in their order, that has the layouts of some arrays.

    Where it cannot have one, that costs a collective: XLA reshards to what the callback asks for.
    Layouts and strides leave the manual axes out. Collectives name devices in the whole mesh.
    """

    def __init__(
        self, devices: Sequence[internals.DeviceAxis], arrays: Sequence[jax.ShapeDtypeStruct]
    ) -> None:
        bounds = [_free_count(devices[i:]) for i in range(len(devices) + 1)]
        self._count, cuts = bounds[0], set(bounds)
        for run in (run for x in arrays for runs in _tiling(x) for run in runs):
            for cut in (run.stride, run.stride * run.size):
                if cut < self._count and all(max(cut, c) % min(cut, c) == 0 for c in cuts):
                    cuts.add(cut)
        steps = itertools.pairwise(sorted(cuts, reverse=True))
        self._strides = {MeshAxis(f"stride{low}", high // low): low for high, low in steps}
        self.layouts = [Layout((), self.splits_of(x)) for x in arrays]

        axes: list[MeshAxis] = []
        for i, (size, manual) in enumerate(devices):
            free = self._split([_Run(bounds[i + 1], size)])
            axes += [MeshAxis(f"manual{i}", size)] if manual else free
        self.mesh = jax.sharding.AbstractMesh(tuple(axis.size for axis in axes), names(axes))

    def _split(self, runs: Sequence[_Run]) -> Split:
        found = (
            axis
            for run in reversed(runs)
            for axis, stride in self._strides.items()
            if run.stride <= stride < run.stride * run.size
        )
        return tuple(dict.fromkeys(found))

    def splits_of(self, x: jax.ShapeDtypeStruct) -> ArraySplits:
        return tuple(map(self._split, _tiling(x)))

    def sharding(self, splits: Sequence[Split]) -> jax.sharding.Sharding:
        axes, groups = list(self._strides), list(splits)
        groups.append(tuple(axis for axis in axes if axis not in sum(groups, ())))
        return internals.tiled_sharding(
            [shards(group) for group in groups],
            [axis.size for axis in axes],
            [axes.index(axis) for group in groups for axis in group],
            self._count,
        )
