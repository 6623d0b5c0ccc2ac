"""The interpreter that replays a jaxpr, following its weights and replacing their products."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxpr_as_fun, jaxprs_in_params

from jaxmma._src.core.recipe import Recipe
from jaxmma._src.interop import control_flow, jaxprs, layers, products, steps, views, weights
from jaxmma._src.interop.control_flow import Value
from jaxmma._src.interop.graph import Graph
from jaxmma._src.interop.jaxprs import Atom
from jaxmma._src.interop.layers import Member
from jaxmma._src.interop.products import PRODUCTS, Observation, Product, Site
from jaxmma._src.interop.uses import Use
from jaxmma._src.interop.views import Untraceable
from jaxmma._src.interop.weights import Weight

SMALLEST_DIMENSION = 128
# In one call. Every layer of a decoder may read one encoding, and the results would pile up.
_MOST_WEIGHTS = 8


@dataclasses.dataclass(frozen=True)
class Rewrite:
    """What to do with the products of one function.

    Attributes:
      explaining: Whether to find each product's kernel, and the products that have no weight.
      observe: Called while each selected product that stays as it is gets traced. Inside `scan`,
        that is once for all the iterations, so it needs a side effect such as `jax.debug.callback`.
    """

    recipe: Recipe | None = None
    explaining: bool = False
    observe: Callable[[Observation], None] | None = None
    _calls: dict[Hashable, tuple[Callable[..., Any], Any]] = dataclasses.field(default_factory=dict)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Uses:
    uses: tuple[Use, ...]


class Frame:
    """One run of one jaxpr."""

    def __init__(self, rewrite: Rewrite, jaxpr: Any, operands: Sequence[Value]) -> None:
        self.rewrite = rewrite
        self.jaxpr, constants = jaxprs.opened(jaxpr)
        self.graph = Graph(self.jaxpr)
        self.uses: list[Use] = []
        self._values: dict[Var, Value] = dict(zip(self.jaxpr.constvars, constants, strict=True))
        self._values.update(zip(self.jaxpr.invars, operands, strict=True))
        self._done: set[int] = set()
        self._names = source_info_util.current_name_stack()

    def run(self) -> list[Value]:
        for context, eqns in itertools.groupby(self.jaxpr.eqns, lambda eqn: eqn.ctx):
            with context.manager:  # It holds the mesh, among other settings.
                for eqn in eqns:
                    if id(eqn) not in self._done:
                        self._evaluate(eqn)
        return list(map(self._read, self.jaxpr.outvars))

    def array(self, value: Value, atom: Atom, operation: str | None, reason: str = "") -> jax.Array:
        """Ends the following of a weight. Without an operation, `explain` does not hear of it."""
        if not isinstance(value, Weight):
            return value
        if operation is not None:
            self.uses.append(Use(value.leaf, operation, reason or None))
        values = weights.decoded(value)
        return values if value.storage is None else jaxprs.typed_as(values, atom)

    def arrays(self, values: Sequence[Value], atoms: Sequence[Atom], operation: str) -> list[Any]:
        return [self.array(*pair, operation) for pair in zip(values, atoms, strict=True)]

    def inline(self, jaxpr: Any, operands: Sequence[Value], atoms: Sequence[Atom]) -> list[Value]:
        """Runs an inner jaxpr, whose operands are `atoms` in this one."""
        inner = Frame(self.rewrite, jaxpr, operands)
        results = inner.run()
        self._adopt(inner.uses, inner.jaxpr, atoms, {})
        return results

    def call(
        self,
        eqn: JaxprEqn,
        operands: Sequence[Value],
        transform: Callable[..., Callable[..., Any]],
        *options: Hashable,
    ) -> list[Value]:
        """Runs an equation's jaxpr under `transform(function, *options)`.

        The leaves are numbered afresh, so that the layers of a model share one trace.
        """
        rewrite, jaxpr = self.rewrite, eqn.params["jaxpr"]

        def function(*operands: Value) -> tuple[list[Value], _Uses]:
            inner = Frame(rewrite, jaxpr, operands)
            return inner.run(), _Uses(tuple(inner.uses))

        def flat(arrays: list[jax.Array]) -> Any:
            return transform(function, *options)(*jax.tree.unflatten(structure, arrays))

        leaves = dict.fromkeys(value.leaf for value in operands if isinstance(value, Weight))
        outer = {} if rewrite.observe else dict(enumerate(leaves))
        inner = {leaf: number for number, leaf in outer.items()}
        arrays, structure = jax.tree.flatten(_renumbered(operands, inner))
        key = jaxpr, transform, options, structure, *map(jax.typeof, arrays), eqn.ctx
        if (known := rewrite._calls.get(key)) is None:
            traced = jax.jit(flat).trace(arrays)
            known = rewrite._calls[key] = jaxpr_as_fun(traced.jaxpr), traced.out_tree
        run, out_tree = known
        results, found = out_tree.unflatten(run(*arrays))
        self._adopt(found.uses, jaxprs.opened(jaxpr)[0], eqn.invars, outer)
        return _renumbered(results, outer)

    def operand(self, atom: Atom, operation: str) -> jax.Array:
        return self.array(self._read(atom), atom, operation)

    def ahead(self, atom: Atom) -> Value | None:
        """A later equation's operand, if it is ready or a few steps such as reshapes make it so."""
        if isinstance(atom, Literal):
            return None
        if atom not in self._values:
            eqn = self.graph.definitions[atom]
            if len(eqn.invars) != 1 or not steps.is_step(eqn) or self.ahead(eqn.invars[0]) is None:
                return None
            with eqn.ctx.manager:
                self._evaluate(eqn)
        return self._values[atom]

    def planned_ahead(self, eqn: JaxprEqn, side: int) -> Member | None:
        """A later product whose other operand is no weight, if it is to become jaxmma's."""
        if not isinstance(weight := self.ahead(eqn.invars[side]), Weight):
            return None
        _, use, product = self._plan(eqn, {side: weight})
        return None if product is None else Member(use, product)

    def record(self, use: Use, product: Product) -> None:
        if self.rewrite.explaining:
            use = use._replace(kernel=products.kernel_of(product))
        self.uses.append(use)

    def define(self, var: Var, value: Value) -> None:
        self._values[var] = value

    def skip(self, eqns: Sequence[JaxprEqn]) -> None:
        """Marks equations whose work a layer has done."""
        self._done.update(map(id, eqns))

    def _adopt(
        self, uses: Sequence[Use], jaxpr: Jaxpr, atoms: Sequence[Atom], leaves: dict[Any, int]
    ) -> None:
        passed: dict[Hashable, Atom] = dict(zip(jaxpr.invars, atoms, strict=True))
        this_call = object()
        for use in uses:
            input: Hashable = this_call, use.input
            if use.input in passed:
                input = self.graph.origin(passed[use.input])[0]
            leaf = leaves.get(use.leaf, use.leaf)
            self.uses.append(use._replace(leaf=leaf, input=input))

    def _read(self, atom: Atom) -> Value:
        value: Value = atom.val if isinstance(atom, Literal) else self._values[atom]
        return value

    def _write(self, eqn: JaxprEqn, results: Sequence[Value]) -> None:
        self._values.update(zip(eqn.outvars, results, strict=True))
        self._done.add(id(eqn))

    def _evaluate(self, eqn: JaxprEqn) -> None:
        operands = list(map(self._read, eqn.invars))
        with jaxprs.source_of(eqn, self._names):
            if Weight not in map(type, operands):
                if self.rewrite.explaining:
                    self.uses.extend(_weightless_products(eqn))
                self._write(eqn, jaxprs.bind(eqn, operands))
                return
            known = len(self.uses)
            self._with_weights(eqn, operands)
        if any(use.formats or use.selected for use in self.uses[known:]):
            _require_undifferentiated(eqn)

    def _with_weights(self, eqn: JaxprEqn, operands: list[Value]) -> None:
        name, first, reason = eqn.primitive.name, operands[0], ""
        if name in PRODUCTS:
            return self._product(eqn, operands)
        if name in control_flow.RULES:
            return self._write(eqn, control_flow.RULES[name](self, eqn, operands))
        if name == "optimization_barrier":
            return self._write(eqn, jax.lax.optimization_barrier(operands))
        if isinstance(first, Weight):
            others: list[Any] = operands[1:]
            try:
                if steps.is_step(eqn):
                    return self._write(eqn, steps.follow(eqn, first, others))
                if name == "gather" and first.storage is not None:
                    rows = steps.gathered_rows(eqn, first, others[0])
                    self.uses.append(Use(first.leaf, "gather rows"))
                    return self._write(eqn, [jaxprs.typed_as(rows, eqn.outvars[0])])
            except Untraceable as error:
                reason = str(error)
        pairs = zip(operands, eqn.invars, strict=True)
        self._write(eqn, jaxprs.bind(eqn, [self.array(*pair, name, reason) for pair in pairs]))

    def _product(self, eqn: JaxprEqn, operands: list[Value]) -> None:
        """Runs a product, together with the later equations that make a layer with it."""
        found = {side: w for side, w in enumerate(operands[:2]) if isinstance(w, Weight)}
        site, use, product = self._plan(eqn, found)
        if product is None:
            self.uses.append(use)
            arrays = [self.array(*pair, None) for pair in zip(operands, eqn.invars, strict=True)]
            if self.rewrite.observe and use.selected and found[site.side].view is not None:
                x, sizes = arrays[1 - site.side], arrays[2:]
                self.rewrite.observe(products.observation(site, found[site.side], x, sizes))
            return self._write(eqn, jaxprs.bind(eqn, arrays))

        x = self.operand(site.input, eqn.primitive.name)
        if len(found) == 1 and not site.is_ragged:
            siblings = itertools.islice(self._siblings(product), _MOST_WEIGHTS - 1)
            layers.run(self, x, [Member(use, product), *siblings])
        if id(eqn) not in self._done:
            groups: list[Any] = operands[2:]
            self._write(eqn, [products.multiply(x, product, groups)])
            self.record(use, product)

    def _siblings(self, product: Product) -> Iterator[Member]:
        """The later products that can share a call with this one."""
        eqn = product.site.eqn
        for other, side in self.graph.products[self.graph.origin(product.site.input)]:
            if other is eqn or id(other) in self._done or other.ctx != eqn.ctx:
                continue
            # XLA could not drop a part of a call whose result nothing reads.
            member = (
                self.planned_ahead(other, side) if self.graph.readers[other.outvars[0]] else None
            )
            if member is not None and member.product.signature == product.signature:
                yield member

    def _plan(self, eqn: JaxprEqn, found: dict[int, Weight]) -> tuple[Site, Use, Product | None]:
        """`found` holds the operands that are weights, by their places."""
        side = max(found, key=lambda side: (found[side].storage is not None, side))
        site, weight, product = Site.of(eqn, side), found[side], None
        _, k, n = shape = site.shape

        refusal = site.refusal()
        if len(found) == 2 and weight.storage is None:
            refusal = "both operands are weights"
        unwanted = None if weight.selected is not False else "the filter leaves it"
        if weight.selected is None and min(k, n) < SMALLEST_DIMENSION:
            unwanted = f"K or N is below {SMALLEST_DIMENSION}"
        recipe = None if unwanted else self.rewrite.recipe

        reason = refusal
        if reason is None and weight.storage is None and recipe is None:
            reason = unwanted or "it is not quantized, and there is no recipe"
        if reason is None:
            try:
                product = Product.of(site, weight, recipe)
            except Untraceable as error:
                reason = str(error)
        use = Use(
            weight.leaf,
            eqn.primitive.name,
            reason,
            shape,
            selected=not (refusal or unwanted),
            input=self.graph.origin(site.input)[0],
            contracted=_leaf_axes(weight, site.w.contracted),
            free=_leaf_axes(weight, site.w.free),
            formats=None if product is None else product.formats,
        )
        return site, use, product


def _renumbered(values: Sequence[Value], numbers: dict[int, int]) -> list[Value]:
    return [
        value.numbered(numbers[value.leaf]) if numbers and isinstance(value, Weight) else value
        for value in values
    ]


def _leaf_axes(weight: Weight, axes: Sequence[int]) -> tuple[int, ...] | None:
    if weight.view is None:
        return None
    return tuple(sorted({factor.axis for factor in views.factors(weight.view[a] for a in axes)}))


def _weightless_products(eqn: JaxprEqn) -> Iterator[Use]:
    if eqn.primitive.name in PRODUCTS:
        yield Use(None, eqn.primitive.name, "neither operand is a weight", Site.of(eqn, 1).shape)
    for jaxpr in jaxprs_in_params(eqn.params):
        for inner in jaxpr.eqns:
            yield from _weightless_products(inner)


def _require_undifferentiated(eqn: JaxprEqn) -> None:
    if jaxprs.is_from_a_derivative(eqn):
        raise ValueError(
            "fn differentiates the products of its weights, and jaxmma cannot tell their gradient "
            "products from layers; expected the function before it is differentiated. Swap the "
            "two: jax.grad(jaxmma.autocast(loss, recipe)), not autocast(jax.grad(loss), recipe)."
        )
