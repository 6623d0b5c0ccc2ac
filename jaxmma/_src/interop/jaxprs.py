"""Reading and replaying the equations of a jaxpr."""

import contextlib
import re
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jax.sharding import NamedSharding

Atom = Var | Literal
_DERIVATIVE = re.compile(r"\b(?:jvp|transpose)\(")


def type_of(atom: Atom) -> jax.core.ShapedArray:
    aval: Any = atom.aval
    result: jax.core.ShapedArray = aval
    return result


def opened(jaxpr: Any) -> tuple[Jaxpr, Sequence[jax.Array]]:
    """A jaxpr and its constants. Before jax 0.11, only some parameters were closed jaxprs."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def source_of(eqn: JaxprEqn, names: Any) -> contextlib.AbstractContextManager[None]:
    """Gives new equations the line of source of this one, and its names after `names`."""
    info = eqn.source_info
    return source_info_util.user_context(info.traceback, name_stack=names + info.name_stack)


def bind(eqn: JaxprEqn, operands: Sequence[Any]) -> list[jax.Array]:
    primitive = eqn.primitive
    out = primitive.bind(*operands, **primitive.get_bind_params(eqn.params))
    return list(out) if primitive.multiple_results else [out]


def forwarded(eqn: JaxprEqn) -> list[int | None]:
    """For each result, the number of the operand that it merely hands back, if there is one.

    NNX's transforms return every parameter in this way.
    """
    name, params = eqn.primitive.name, eqn.params
    if name in ("jit", "remat2"):
        return returned_arguments(params["jaxpr"])
    if name == "cond":
        answers = zip(*map(returned_arguments, params["branches"]), strict=True)
        return [a + 1 if a is not None and {a} >= {*rest} else None for a, *rest in answers]
    if name == "while":
        own = enumerate(returned_arguments(params["body_jaxpr"]), params["body_nconsts"])
        return [params["cond_nconsts"] + i if i == found else None for i, found in own]
    if name == "scan":
        start, end = carry_of(eqn)
        own = enumerate(returned_arguments(params["jaxpr"]), start)
        return [a if a is not None and (a == i if i < end else a >= end) else None for i, a in own]
    return [None] * len(eqn.outvars)


def returned_arguments(closed: Any) -> list[int | None]:
    """As `forwarded`, for a whole jaxpr."""
    jaxpr, _ = opened(closed)
    sources = list(map(id, jaxpr.outvars))
    pending = set(sources)
    for eqn in reversed(jaxpr.eqns):
        if eqn.primitive.multiple_results and not pending.isdisjoint(map(id, eqn.outvars)):
            pairs = zip(eqn.outvars, forwarded(eqn), strict=True)
            earlier = {id(var): id(eqn.invars[i]) for var, i in pairs if i is not None}
            sources = [earlier.get(source, source) for source in sources]
            pending = set(sources)
    numbers = {id(var): number for number, var in enumerate(jaxpr.invars)}
    return list(map(numbers.get, sources))


def carry_of(scan: JaxprEqn) -> tuple[int, int]:
    """Where the carry starts and ends among the operands. Releases of JAX record it differently."""
    body, _ = opened(scan.params["jaxpr"])

    def unsliced(outer: Sequence[Atom], inner: Sequence[Atom]) -> int:
        ranks = ([len(getattr(atom.aval, "shape", ())) for atom in own] for own in (outer, inner))
        return sum(a == b for a, b in zip(*ranks, strict=True))

    end = unsliced(scan.invars, body.invars)
    return end - unsliced(scan.outvars, body.outvars), end


def is_from_a_derivative(eqn: JaxprEqn) -> bool:
    return _DERIVATIVE.search(str(eqn.source_info.name_stack)) is not None


def unsplit(x: jax.Array) -> jax.Array:
    """Lets a small array meet one of any layout on an Explicit mesh."""
    mesh = jax.typeof(x).sharding.mesh
    return jax.sharding.reshard(x, NamedSharding(mesh, jax.P())) if mesh.explicit_axes else x


def typed_as(x: jax.Array, atom: Atom) -> jax.Array:
    """Gives a new value the type of the one that it replaces, which later equations expect."""
    wanted, found = type_of(atom), jax.typeof(x)
    if found == wanted:
        return x
    if wanted.sharding.mesh.explicit_axes and found.sharding != wanted.sharding:
        x = jax.sharding.reshard(x, wanted.sharding)
    if missing := wanted.manual_axis_type.varying - found.manual_axis_type.varying:
        x = lax.pcast(x, tuple(sorted(missing)), to="varying")
    if (found.dtype, found.weak_type) != (wanted.dtype, wanted.weak_type):
        x = lax.convert_element_type_p.bind(
            x, new_dtype=wanted.dtype, weak_type=wanted.weak_type, sharding=None
        )
    return x
