"""Turns a `dot_general` or `ragged_dot` of a weight into jaxmma's product."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxmma._src.core.array import QuantizedArray, swapped
from jaxmma._src.core.hadamard import rotate
from jaxmma._src.core.recipe import Recipe
from jaxmma._src.interop import jaxprs, views
from jaxmma._src.interop.views import Untraceable, View
from jaxmma._src.interop.weights import Matrices, Weight
from jaxmma._src.ops.contraction import AxisRoles
from jaxmma._src.ops.dot import explain, scaled_dot
from jaxmma._src.ops.ragged import ragged_scaled_dot

PRODUCTS = DENSE, RAGGED = "dot_general", "ragged_dot_general"


@dataclasses.dataclass(frozen=True)
class Site:
    """A product's equation, with the roles of the axes of its input and of its weight.

    Attributes:
      side: The weight's place among the operands.
      w: The contracted axes are in the weight's own order, so that blocks run as they would in a
        product written by hand. The groups of a ragged product count as its batch.
    """

    eqn: JaxprEqn
    side: int
    x: AxisRoles
    w: AxisRoles

    @staticmethod
    def of(eqn: JaxprEqn, side: int) -> Site:
        ragged = eqn.params.get("ragged_dot_dimension_numbers")
        numbers = ragged.dot_dimension_numbers if ragged else eqn.params["dimension_numbers"]
        contracted, batch = numbers
        if ragged:
            batch = batch[0], (*batch[1], *ragged.rhs_group_dimensions)
        order = sorted(range(len(contracted[side])), key=contracted[side].__getitem__)

        def roles(own: int) -> AxisRoles:
            axes = range(jaxprs.type_of(eqn.invars[own]).ndim)
            free = tuple(a for a in axes if a not in (*batch[own], *contracted[own]))
            return AxisRoles(tuple(batch[own]), free, tuple(contracted[own][i] for i in order))

        return Site(eqn, side, roles(1 - side), roles(side))

    @property
    def is_ragged(self) -> bool:
        return self.eqn.primitive.name == RAGGED

    @property
    def input(self) -> jaxprs.Atom:
        return self.eqn.invars[1 - self.side]

    @functools.cached_property
    def shape(self) -> tuple[int, int, int]:
        """M, K and N."""
        x, w = (jaxprs.type_of(atom).shape for atom in (self.input, self.eqn.invars[self.side]))
        parts = (x, self.x.free), (w, self.w.contracted), (w, self.w.free)
        m, k, n = (math.prod(shape[axis] for axis in axes) for shape, axes in parts)
        return m, k, n

    def refusal(self) -> str | None:
        """Why jaxmma has no such product."""
        result = jaxprs.type_of(self.eqn.outvars[0])
        for dtype in (jaxprs.type_of(self.input).dtype, result.dtype):
            if not jnp.issubdtype(dtype, jnp.floating):
                return f"it computes in {dtype}"
        if self.shape[1] == 1:
            return "it sums nothing"
        if self.is_ragged:
            numbers = self.eqn.params["ragged_dot_dimension_numbers"]
            counts = [tuple(map(len, roles.groups)) for roles in (self.x, self.w)]
            if (
                (self.side, counts) != (1, [(0, 1, 1), (1, 1, 1)])
                or tuple(numbers.lhs_ragged_dimensions) != self.x.free
                or self.eqn.params["group_offset"] is not None
            ):
                return "it is not [M, K] by [G, K, N] with groups along M"
        return None


class _Input(NamedTuple):
    """What is done to the input. Products that agree on it share their quantized input."""

    source: View
    target: View
    hadamard: int
    batch: tuple[int, ...]
    contracted: tuple[int, ...]

    def apply(self, x: jax.Array) -> jax.Array:
        x = views.rearranged(x, self.source, self.target)
        return rotate(x, -1, self.hadamard) if self.hadamard else x


@dataclasses.dataclass(frozen=True)
class Product:
    """A site that is ready to run, with the input on the left and the weight on the right.

    Attributes:
      rhs: The weight, which for a ragged product is [G, K, N].
      batch: Its batch axes. `contracted` is likewise.
      computed: The axes of jaxmma's result.
      wanted: Those of the equation's.
    """

    site: Site
    recipe: Recipe | None
    input: _Input
    rhs: jax.Array | QuantizedArray
    batch: tuple[int, ...]
    contracted: tuple[int, ...]
    computed: View
    wanted: View

    @staticmethod
    def of(site: Site, weight: Weight, recipe: Recipe | None) -> Product:
        """Raises `Untraceable` if the weight cannot be read packed."""
        view: View
        if weight.storage is None:
            view = plain_view(weight.value)
            rhs, stored, roles, hadamard = weight.value, view, site.w, 0
        else:
            assert weight.view is not None
            view, matrices = weight.view, Matrices.of(weight)
            if site.is_ragged:
                matrices = matrices.led_by(view[site.w.batch[0]])
            rhs, stored, hadamard = matrices.array, matrices.axes, matrices.hadamard
            roles = _stored_roles(site, view, matrices)

        source = _input_view(site, view)
        tokens = _pick(source, site.x.free)
        shared = () if site.is_ragged else _pick(stored, roles.batch)
        if weight.storage is None and not site.is_ragged:  # `scaled_dot` takes any order of axes.
            input = _Input(source, source, 0, site.x.batch, site.x.contracted)
        else:
            target = (*shared, *tokens, *_pick(stored, roles.contracted))
            last = tuple(range(len(shared) + len(tokens), len(target)))
            input = _Input(source, target, hadamard, tuple(range(len(shared))), last)
        if site.is_ragged:
            order = (*roles.batch, *roles.contracted, *roles.free)
            if weight.storage is None:
                rhs = rhs.transpose(order)
            elif order != (0, 1, 2):
                rhs = swapped(rhs)

        columns = _pick(view, site.w.free)
        sides = (*tokens, *columns) if site.side else (*columns, *tokens)
        computed = (*shared, *tokens, *_pick(stored, roles.free))
        wanted = (*_pick(source, site.x.batch), *sides)
        return Product(site, recipe, input, rhs, roles.batch, roles.contracted, computed, wanted)

    @property
    def signature(self) -> tuple[object, ...]:
        """Equal for products of one input that a single call can compute."""
        eqn = self.site.eqn
        dtype = jaxprs.type_of(eqn.outvars[0]).dtype
        return self.input, self.recipe, eqn.params["precision"], dtype, tuple(eqn.invars[2:])

    @property
    def formats(self) -> tuple[str, str]:
        recipe, rhs = self.recipe, self.rhs
        stored = rhs.format if isinstance(rhs, QuantizedArray) else recipe and recipe.weights
        input = (recipe and recipe.activations) or jaxprs.type_of(self.site.input).dtype
        return str(input), str(stored or rhs.dtype)

    def options(self) -> dict[str, Any]:
        eqn = self.site.eqn
        result = jaxprs.type_of(eqn.outvars[0])
        options = {
            "precision": eqn.params["precision"],
            "preferred_element_type": result.dtype,
            "recipe": self.recipe,
        }
        if self.site.is_ragged:
            return options
        numbers = (self.input.contracted, self.contracted), (self.input.batch, self.batch)
        return options | {
            "dimension_numbers": numbers,
            "out_sharding": self.out_sharding(self.computed),
        }

    def out_sharding(self, axes: View) -> jax.NamedSharding | None:
        """That of a dense product's result when it has these axes, if the equation names one."""
        eqn = self.site.eqn
        sharding: jax.NamedSharding = jaxprs.type_of(eqn.outvars[0]).sharding
        mesh = sharding.mesh
        if eqn.params["out_sharding"] is None or not mesh.explicit_axes or mesh.auto_axes:
            return None
        entries = views.carried(jax.P(*sharding.spec.partitions), self.wanted, axes)
        return sharding.update(spec=sharding.spec.update(partitions=entries))


def plain_view(weight: jax.Array) -> View:
    """A float weight is multiplied as `fn` has it, whatever it was in the leaf."""
    return tuple((views.Factor(axis, 1, size),) for axis, size in enumerate(weight.shape))


def _pick(view: View, axes: Sequence[int]) -> View:
    return tuple(view[axis] for axis in axes)


def _input_view(site: Site, view: View) -> View:
    """The input's batch and contracted axes get the factors of the weight's."""
    source = list(views.foreign(jaxprs.type_of(site.input).shape))
    for own, other in ((site.x.batch, site.w.batch), (site.x.contracted, site.w.contracted)):
        for axis, paired in zip(own, other, strict=False):
            source[axis] = view[paired]
    return tuple(source)


def _stored_roles(site: Site, view: View, matrices: Matrices) -> AxisRoles:
    """The role of each axis of packed matrices, whose factors must all have the same one."""
    batch, free, contracted = ({*views.factors(_pick(view, axes))} for axes in site.w.groups)
    found: tuple[list[int], list[int], list[int]] = [], [], []
    for index, axis in enumerate(matrices.axes):
        if axis:
            role = next(
                (i for i, own in enumerate((batch, free, contracted)) if {*axis} <= own), None
            )
        else:
            role = 0 if index < len(matrices.axes) - 2 else 1
        if role is None:
            raise Untraceable("the product splits an axis of its matrices")
        found[role].append(index)
    roles = AxisRoles(tuple(found[0]), tuple(found[1]), tuple(found[2]))
    if matrices.hadamard and len(matrices.axes) - 1 not in roles.contracted:
        raise Untraceable("the product does not run along its rotated axis")
    if site.is_ragged and list(map(len, roles.groups)) != [1, 1, 1]:
        raise Untraceable("its experts are not matrices")
    return roles


def multiply(x: jax.Array, product: Product, sizes: Sequence[jax.Array]) -> jax.Array:
    """Runs a product by itself. `sizes` holds a ragged product's groups."""
    x = product.input.apply(x)
    if product.site.is_ragged:
        out = ragged_scaled_dot(x, product.rhs, sizes[0], **product.options())
    else:
        out = scaled_dot(x, product.rhs, **product.options())
    out = views.rearranged(out, product.computed, product.wanted)
    return jaxprs.typed_as(out, product.site.eqn.outvars[0])


def kernel_of(product: Product) -> str:
    def stand_in(atom: jaxprs.Atom) -> jax.Array:
        own = jaxprs.type_of(atom)
        return jaxprs.typed_as(jnp.zeros(own.shape, own.dtype), atom)

    site, options = product.site, product.options()
    if site.is_ragged:
        options["group_sizes"] = stand_in(site.eqn.invars[2])
    return explain(product.input.apply(stand_in(site.input)), product.rhs, **options).kernel


@dataclasses.dataclass(frozen=True)
class Observation:
    """The input of a product that the filter takes, as the product is traced.

    Attributes:
      leaf: The weight's number among the leaves.
      x: `[*batch, tokens, K]`. K is in the order in which the leaf's contracted axes flatten.
      contracted: The factors of K, which show if the product reads only a part of the leaf's.
      corners: int32 `[*batch, leaf.ndim]`: for each matrix, the index in the leaf of its first
        element. Along the axes of stacked layers and of experts, that says which one it is.
      group_sizes: For a ragged product, whose `x` has no batch and whose `corners` has one row for
        each group.
    """

    leaf: int
    x: jax.Array
    contracted: views.Axis
    corners: jax.Array
    group_sizes: jax.Array | None


def observation(
    site: Site, weight: Weight, x: jax.Array, sizes: Sequence[jax.Array]
) -> Observation:
    view = weight.view
    assert view is not None and weight.corner is not None
    source, contracted = _input_view(site, view), _pick(view, site.w.contracted)
    k = views.along(contracted, range(len(weight.corner)))
    tokens = views.factors(_pick(source, site.x.free))
    x = views.rearranged(x, source, (*_pick(source, site.x.batch), tokens, k))

    batch = _pick(view, site.w.batch)
    shape = tuple(map(views.size_of, batch))
    indices = lax.iota(jnp.int32, math.prod(shape))
    corners: Any = jax.vmap(lambda i: weight.moved(views.factors(batch), i).corner)(indices)
    return Observation(weight.leaf, x, k, corners.reshape(*shape, -1), sizes[0] if sizes else None)
