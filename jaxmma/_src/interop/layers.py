"""Runs products that share an input, and the equations after them, as `linear` and `mlp`.

An equation joins a layer only if nothing else reads its operand, and if whatever else it needs is
ready when the layer's first product is reached.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Var

from jaxmma._src.core.array import QuantizedArray, swapped
from jaxmma._src.core.weight import WeightLayout, assemble_weight
from jaxmma._src.interop import activations, jaxprs, products, views
from jaxmma._src.interop.products import Product, Site
from jaxmma._src.interop.uses import Use
from jaxmma._src.interop.views import Axis, View
from jaxmma._src.interop.weights import Weight
from jaxmma._src.mesh.layout import names_in
from jaxmma._src.ops.arguments import promoted
from jaxmma._src.ops.layers import linear, mlp

if TYPE_CHECKING:
    from jaxmma._src.interop.rewrite import Frame

# The layers of a model share these traces.
_STATIC = "activation", "recipe", "out_sharding"
_linear, _mlp = (jax.jit(fn, static_argnames=_STATIC, inline=True) for fn in (linear, mlp))


class Member(NamedTuple):
    use: Use
    product: Product


@dataclasses.dataclass
class _Projection:
    """A product as `[*tokens, K]` by `[K, N]`, with the equations that have joined it so far.

    Attributes:
      result: That of the last of `eqns`.
      on_the_left: Whether the weight's axes come first in that result.
      bias: As the equation adds it. `residual` is likewise.
    """

    use: Use
    product: Product
    tokens: View
    k: Axis
    n: Axis
    eqns: list[JaxprEqn]
    result: Var
    on_the_left: bool
    bias: jaxprs.Atom | None = None
    residual: jaxprs.Atom | None = None

    @staticmethod
    def of(member: Member) -> _Projection | None:
        """None if `linear` cannot say what the equation says."""
        product, site = member.product, member.product.site
        eqn, input, rhs = site.eqn, product.input, product.rhs
        if site.is_ragged or site.w.batch or not site.w.free or eqn.params["precision"] is not None:
            return None
        x, result = jaxprs.type_of(site.input), jaxprs.type_of(eqn.outvars[0])
        if isinstance(rhs, QuantizedArray):
            fits = rhs.ndim == 2 and product.contracted == (1,) and x.dtype == result.dtype
        else:
            fits = promoted([x, rhs]) == result.dtype and _flattens_in_place(site)
        tokens, n = product.computed[: len(site.x.free)], product.computed[len(site.x.free) :]
        k = [input.target[axis] for axis in input.contracted]
        own = _Projection(
            *member,
            tokens,
            views.factors(k),
            views.factors(n),
            [eqn],
            eqn.outvars[0],
            not site.side,
        )
        in_order = (
            views.factors(input.source[axis] for axis in site.x.contracted) == own.k
            and views.factors(product.wanted[axis] for axis in own.columns) == own.n
        )
        return own if fits and in_order else None

    @property
    def columns(self) -> range:
        """The axes of the result that come from the weight."""
        start = 0 if self.on_the_left else len(self.tokens)
        return range(start, start + len(self.product.site.w.free))

    @property
    def axes(self) -> View:
        """Those of the result."""
        wanted, count = self.product.wanted, len(self.columns)
        was_transposed = not (self.product.site.side or self.on_the_left)
        return (*wanted[count:], *wanted[:count]) if was_transposed else wanted

    @property
    def out_sharding(self) -> Any:
        return self.product.out_sharding((*self.tokens, self.n))

    def absorb(self, *eqns: JaxprEqn) -> None:
        self.eqns.extend(eqns)
        self.result = eqns[-1].outvars[0]

    def rows(self, x: jax.Array) -> jax.Array:
        return views.rearranged(x, self.product.input.source, (*self.tokens, self.k))

    def weight(self) -> Any:
        rhs, hadamard = self.product.rhs, self.product.input.hadamard
        if not isinstance(rhs, QuantizedArray):
            return views.rearranged(rhs, products.plain_view(rhs), (self.k, self.n))
        if not hadamard:
            return swapped(rhs)
        dtype = jaxprs.type_of(self.result).dtype
        return assemble_weight(
            swapped(rhs), WeightLayout.of(rhs.shape[::-1], dtype, [0], (), hadamard)
        )


def _flattens_in_place(site: Site) -> bool:
    """Whether a float weight's K and N can each become one axis, without data changing device.

    An Explicit mesh may then split only the first axis of each, such as that of the heads.
    """
    eqn, start = site.eqn, len(site.x.free) if site.side else 0
    runs = (
        (site.input, site.x.contracted),
        (eqn.invars[site.side], site.w.contracted),
        (eqn.invars[site.side], site.w.free),
        (eqn.outvars[0], range(start, start + len(site.w.free))),
    )
    for atom, axes in runs:
        sharding = jaxprs.type_of(atom).sharding
        for axis in axes[1:]:
            if any(
                sharding.mesh.shape[name] > 1 for name in names_in(sharding.spec.partitions[axis])
            ):
                return False
    return True


def run(frame: Frame, x: jax.Array, group: Sequence[Member]) -> None:
    """Runs the first product, if a layer gains anything for it, and the others of that layer."""
    first = _Projection.of(group[0])
    if first is None:
        return
    others = (own for own in map(_Projection.of, group[1:]) if own is not None)
    projections = [first, *(own for own in others if own.out_sharding == first.out_sharding)]
    for projection in projections:
        _take_transpose(frame, projection)
        _take_bias(frame, projection)
    for projection in list(projections):
        if taken := _run_mlp(frame, x, projection, projections):
            projections = [own for own in projections if all(own is not each for each in taken)]
    if projections and projections[0] is first:
        _run_linear(frame, x, projections)


def _run_linear(frame: Frame, x: jax.Array, projections: Sequence[_Projection]) -> None:
    first, name = projections[0], None
    if len(projections) == 1:
        if activation := activations.applied_to(first.result, frame.graph):
            name = activation.name
            first.absorb(*activation.eqns)
        _take_residual(frame, first)
        if len(first.eqns) == 1:
            return
    results = _linear(
        first.rows(x),
        tuple(own.weight() for own in projections),
        bias=tuple(_bias(frame, own) for own in projections),
        activation=name,
        residual=_residual(frame, first),
        recipe=first.product.recipe,
        out_sharding=first.out_sharding,
    )
    shared = f"linear of {len(projections)} weights" if len(projections) > 1 else "linear"
    for projection, result in zip(projections, results, strict=True):
        _finish(frame, projection, result, shared, name)


def _run_mlp(
    frame: Frame, x: jax.Array, activated: _Projection, projections: Sequence[_Projection]
) -> list[_Projection]:
    """Runs the MLP in which a projection is activated, if any, and returns its first layer."""
    activation = activations.applied_to(activated.result, frame.graph)
    if activation is None or activated.out_sharding is not None:
        return []
    first, eqns, hidden = [activated], list(activation.eqns), activation.result
    if gating := frame.graph.only_reader(hidden, "mul"):
        eqn, place = gating
        up = next((own for own in projections if own.result is eqn.invars[place]), None)
        if up is None or not frame.graph.only_reader(up.result, "mul") or not _alike(activated, up):
            return []
        first, eqns, hidden = [activated, up], [*eqns, eqn], eqn.outvars[0]
    down = _next_projection(frame, activated, hidden)
    if down is None:
        return []

    activated.absorb(*eqns)
    _take_transpose(frame, down)
    _take_bias(frame, down)
    _take_residual(frame, down)
    absent = [None] * (2 - len(first))
    result = _mlp(
        activated.rows(x),
        None if absent else first[0].weight(),
        first[-1].weight(),
        down.weight(),
        activation=activation.name,
        biases=(*absent, *(_bias(frame, own) for own in (*first, down))),
        residual=_residual(frame, down),
        recipe=down.product.recipe,
        out_sharding=down.out_sharding,
    )
    for own in first:
        _finish(frame, own, None, "mlp", activation.name if own is activated else None)
    _finish(frame, down, result, "mlp", None)
    return first


def _alike(gate: _Projection, up: _Projection) -> bool:
    shapes = {jaxprs.type_of(own.result).shape for own in (gate, up)}
    return len(shapes) == 1 and gate.columns == up.columns


def _next_projection(frame: Frame, first: _Projection, hidden: Var) -> _Projection | None:
    """The product that alone reads the hidden layer, if it contracts just the first one's N."""
    reader = frame.graph.only_reader(hidden, products.DENSE)
    member = reader and frame.planned_ahead(*reader)
    down = member and _Projection.of(member)
    if not down or down.product.recipe != first.product.recipe:
        return None
    return down if down.product.site.x.contracted == tuple(first.columns) else None


def _addition(frame: Frame, projection: _Projection) -> tuple[JaxprEqn, jaxprs.Atom, Any] | None:
    """The addition that alone reads the result, with its other operand and that one's value."""
    if reader := frame.graph.only_reader(projection.result, "add"):
        eqn, place = reader
        if (value := frame.ahead(eqn.invars[place])) is not None:
            return eqn, eqn.invars[place], value
    return None


def _take_transpose(frame: Frame, projection: _Projection) -> None:
    """`w @ x` under `vmap` ends by moving the tokens in front."""
    if projection.on_the_left and (
        found := frame.graph.only_reader(projection.result, "transpose")
    ):
        columns, rank = projection.columns, len(projection.axes)
        if found[0].params["permutation"] == (*range(len(columns), rank), *columns):
            projection.on_the_left = False
            projection.absorb(found[0])


def _take_bias(frame: Frame, projection: _Projection) -> None:
    if addition := _addition(frame, projection):
        eqn, atom, value = addition
        shape, columns = jaxprs.type_of(projection.result).shape, projection.columns
        one_row = tuple(size if axis in columns else 1 for axis, size in enumerate(shape))
        # With one token, a residual has the shape of a bias.
        if jaxprs.type_of(atom).shape == one_row and (
            one_row != shape or isinstance(value, Weight)
        ):
            projection.bias = atom
            projection.absorb(eqn)


def _take_residual(frame: Frame, projection: _Projection) -> None:
    # With the weight on the left, the residual would have to be transposed.
    if not projection.on_the_left and (found := _addition(frame, projection)):
        eqn, atom, _ = found
        if jaxprs.type_of(atom).shape == jaxprs.type_of(projection.result).shape:
            projection.residual = atom
            projection.absorb(eqn)


def _bias(frame: Frame, projection: _Projection) -> jax.Array | None:
    if projection.bias is None:
        return None
    axes = enumerate(projection.axes)
    source = [own if axis in projection.columns else () for axis, own in axes]
    return views.rearranged(frame.operand(projection.bias, "add"), source, [projection.n])


def _residual(frame: Frame, projection: _Projection) -> jax.Array | None:
    if projection.residual is None:
        return None
    residual = frame.operand(projection.residual, "add")
    return views.rearranged(residual, projection.axes, (*projection.tokens, projection.n))


def _finish(
    frame: Frame, own: _Projection, result: jax.Array | None, layer: str, activation: str | None
) -> None:
    """Records a projection. One whose result is None ends in the hidden layer."""
    parts = {"bias": own.bias, activation: activation, "residual": own.residual}
    note = ", ".join([layer, *(str(name) for name, part in parts.items() if part is not None)])
    frame.record(own.use._replace(layer=note), own.product)
    frame.skip(own.eqns)
    if result is not None:
        result = views.rearranged(result, (*own.tokens, own.n), own.axes)
        frame.define(own.result, jaxprs.typed_as(result, own.result))
