"""Finds the activations that kernels fuse among a jaxpr's equations, by their formulas."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from jaxmma._src.core.epilogue import ACTIVATIONS
from jaxmma._src.interop import jaxprs
from jaxmma._src.interop.graph import Graph
from jaxmma._src.interop.jaxprs import Atom

_COMMUTING = ("add", "mul")
_ELEMENTWISE = (*_COMMUTING, "integer_pow", "logistic", "max", "square", "tanh")
_SPELLINGS = (*ACTIVATIONS.items(), ("relu2", lambda x: jnp.square(jax.nn.relu(x))))
_INPUT = "x"

Formula = Hashable  # Nested tuples over `_INPUT` and numbers. None is for what is no formula.


class Activation(NamedTuple):
    name: str
    eqns: tuple[JaxprEqn, ...]
    result: Var


def applied_to(var: Var, graph: Graph) -> Activation | None:
    """The activation of a value, if nothing else reads that value or any step on the way."""
    formulas: dict[Var, Formula] = {var: _INPUT}
    steps: dict[Var, dict[int, JaxprEqn]] = {var: {}}
    reached = [var]
    for source in reached:
        for eqn in graph.readers[source]:
            if eqn is None or len(eqn.outvars) != 1 or (result := eqn.outvars[0]) in formulas:
                continue
            if (formula := _of_equation(eqn, formulas)) is None:
                continue
            earlier = (steps[atom] for atom in eqn.invars if isinstance(atom, Var))
            own = {key: step for each in earlier for key, step in each.items()} | {id(eqn): eqn}
            formulas[result], steps[result] = formula, own
            reached.append(result)
    dtype = jaxprs.type_of(var).dtype
    for result in reversed(reached[1:]):
        own = steps[result]
        inner = (var, *(step.outvars[0] for step in own.values() if step.outvars[0] is not result))
        if all(id(reader) in own for each in inner for reader in graph.readers[each]):
            for name, function in _SPELLINGS:
                if _of_function(function, dtype) == formulas[result]:
                    return Activation(name, tuple(own.values()), result)
    return None


@functools.cache
def _of_function(function: Callable[[jax.Array], jax.Array], dtype: np.dtype[Any]) -> Formula:
    return _of_jaxpr(jax.make_jaxpr(function)(jax.ShapeDtypeStruct((), dtype)), [_INPUT])


def _of_atom(atom: Atom, formulas: dict[Var, Formula]) -> Formula:
    if isinstance(atom, Literal):
        is_number = np.ndim(atom.val) == 0 and jnp.issubdtype(
            jaxprs.type_of(atom).dtype, jnp.floating
        )
        return float(atom.val) if is_number else None
    return formulas.get(atom)


def _of_equation(eqn: JaxprEqn, formulas: dict[Var, Formula]) -> Formula:
    name, operands = eqn.primitive.name, [_of_atom(atom, formulas) for atom in eqn.invars]
    if None in operands or len(eqn.outvars) != 1:
        return None
    if name == "jit":
        return _of_jaxpr(eqn.params["jaxpr"], operands)
    if name == "custom_jvp_call":  # Only the function's source tells whose derivative it has.
        call = eqn.params["call_jaxpr"]
        inner = _of_jaxpr(call, operands)
        return inner and (jaxprs.opened(call)[0].debug_info.func_src_info, inner)
    if name not in _ELEMENTWISE:
        return None
    return name, *eqn.params.items(), frozenset(operands) if name in _COMMUTING else tuple(operands)


def _of_jaxpr(closed: Any, operands: Sequence[Formula]) -> Formula:
    jaxpr, _ = jaxprs.opened(closed)
    formulas = dict(zip(jaxpr.invars, operands, strict=True))
    for eqn in jaxpr.eqns:
        if (formula := _of_equation(eqn, formulas)) is None:
            return None
        formulas[eqn.outvars[0]] = formula
    return _of_atom(jaxpr.outvars[0], formulas)
