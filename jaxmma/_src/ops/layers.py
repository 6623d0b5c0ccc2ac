"""`linear` and `mlp`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxmma._src.core import checks
from jaxmma._src.core.array import QuantizedArray
from jaxmma._src.core.epilogue import ACTIVATIONS
from jaxmma._src.core.recipe import Recipe
from jaxmma._src.core.weight import QuantizedWeight
from jaxmma._src.mesh.explicit import OutSharding
from jaxmma._src.ops.arguments import parse_argument
from jaxmma._src.ops.projections import Options, Projection, project
from jaxmma._src.ops.served_gate import served_gate

Activation = str | Callable[..., jax.Array] | None


def linear(
    x: Any,
    w: Any,
    *,
    bias: Any = None,
    activation: Activation = None,
    residual: Any = None,
    recipe: str | Recipe | None = None,
    key: jax.Array | None = None,
    out_sharding: OutSharding = None,
    implementation: str | None = None,
) -> Any:
    """Computes `activation(x @ w + bias) + residual`, for one weight or for several that share x.

    It equals that formula written with `scaled_dot`, but may skip a rounding to 16 bits.

    Args:
      x: [..., K].
      w: [K, N]: a float array, a `QuantizedArray` blocked along K, or a `QuantizedWeight`. With a
        tuple of them, such as (q, k, v), the result is a tuple.
      bias: [N]. With a tuple of weights, a tuple of biases or Nones.
      activation: "silu", "gelu", "relu" or "relu2", which kernels fuse, or any function.
      residual: An array that broadcasts to the result. With a tuple of weights, also a tuple.
      recipe: As for `scaled_dot`.
      key: As for `scaled_dot`.
      out_sharding: That of each result, as for `scaled_dot`.
      implementation: As for `scaled_dot`.

    >>> import jax.numpy as jnp, jaxmma
    >>> w = jaxmma.quantize(jnp.ones((32, 2)), "mxfp4", axis=0)
    >>> linear(jnp.ones(32), w, bias=jnp.array([1.0, -40.0]), activation="relu")
    Array([33.,  0.], dtype=float32)
    """
    x = parse_argument("x", x, None).value
    check_activation(activation)
    options = Options(recipe, key, out_sharding, implementation)
    if not isinstance(w, (tuple, list)):
        projection = _projection(x.shape, "w", w, "bias", bias)
        residual = _checked_residual("residual", residual, x, projection)
        return project(x, [projection], options, activation, residuals=[residual])[0].value

    if not w:
        raise ValueError("w is empty; expected a weight, or a tuple of one or more")
    projections = [
        _projection(x.shape, f"w[{i}]", weight, f"bias[{i}]", own)
        for i, (weight, own) in enumerate(zip(w, one_each("bias", bias, len(w)), strict=True))
    ]
    shared = not isinstance(residual, (tuple, list))
    residuals = [residual] * len(w) if shared else one_each("residual", residual, len(w))
    residuals = [
        _checked_residual("residual" if shared else f"residual[{i}]", own, x, projections[i])
        for i, own in enumerate(residuals)
    ]
    outputs = project(x, projections, options, activation, residuals=residuals)
    return tuple(output.value for output in outputs)


def mlp(
    x: Any,
    gate: Any,
    up: Any,
    down: Any,
    *,
    activation: Activation = "silu",
    biases: Sequence[Any] | None = None,
    residual: Any = None,
    recipe: str | Recipe | None = None,
    key: jax.Array | None = None,
    out_sharding: OutSharding = None,
    implementation: str | None = None,
) -> jax.Array:
    """Computes `(activation(x @ gate) * (x @ up)) @ down + residual`.

    It equals that formula written with `scaled_dot`, but may skip a rounding to 16 bits.

    Args:
      x: [..., K].
      gate: [K, H], a weight as `linear` takes it. With None, the hidden layer is
        `activation(x @ up)`.
      up: [K, H].
      down: [H, N].
      activation: As for `linear`. Beside a gate, a function takes `x @ gate` and `x @ up`, and
        returns the hidden layer.
      biases: Those of gate, up and down, each an array or None.
      residual: An array that broadcasts to the result.
      recipe: As for `scaled_dot`.
      key: As for `scaled_dot`.
      out_sharding: That of the result, as for `scaled_dot`.
      implementation: As for `scaled_dot`.

    >>> import jax.numpy as jnp
    >>> x, up, down = jnp.ones((1, 32)), jnp.ones((32, 64)), jnp.ones((64, 2))
    >>> mlp(x, up, up, down, activation="relu", recipe="mxfp8")
    Array([[65536., 65536.]], dtype=float32)
    """
    x = parse_argument("x", x, None).value
    check_activation(activation)
    *first, last = mlp_projections(x.shape, gate, up, down, biases)
    options = Options(recipe, key, out_sharding, implementation)
    inner = dataclasses.replace(options, out_sharding=None)
    ((hidden, halves),) = project(x, first, inner, activation, gated=gate is not None)
    check_input(hidden.shape, "the hidden layer", last.w.shape, "down")
    residual = _checked_residual("residual", residual, hidden, last)
    source = halves or served_gate(x, [*first, last], activation, recipe, hidden.dtype)
    return project(hidden, [last], options, residuals=[residual], source=source)[0].value


def mlp_projections(
    shape: tuple[int, ...], gate: Any, up: Any, down: Any, biases: object, has_experts: bool = False
) -> list[Projection]:
    """Checks the gate if there is one, up and down. The input of down is still to be checked."""
    gate_bias, up_bias, down_bias = one_each("biases", biases, 3)
    first = [_projection(shape, "up", up, "biases[1]", up_bias, has_experts)]
    if gate is not None:
        first.insert(0, _projection(shape, "gate", gate, "biases[0]", gate_bias, has_experts))
        if gate.shape != up.shape:
            raise checks.ShapeError(
                f"gate has shape {gate.shape} and up {up.shape}; expected them to be equal"
            )
    elif gate_bias is not None:
        raise ValueError("biases[0] is the gate's; expected None with gate=None")
    down = _weight("down", down)
    if len(down.shape) != len(up.shape) or down.shape[:-2] != up.shape[:-2]:
        expected = "[G, K, H] and [G, H, N]" if has_experts else "[K, H] and [H, N]"
        raise checks.ShapeError(
            f"up has shape {up.shape} and down {down.shape}; expected {expected}"
        )
    return [*first, Projection(down, _bias("biases[2]", down_bias, "down", down))]


def check_activation(activation: object) -> None:
    if activation is None or callable(activation):
        return
    expected = f"a function, None or one of {', '.join(ACTIVATIONS)}"
    if not isinstance(activation, str):
        raise TypeError(f"activation must be {expected}, got {activation!r}")
    if activation not in ACTIVATIONS:
        raise ValueError(f"unknown activation {activation!r}; expected {expected}")


def one_each(name: str, values: object, count: int) -> Sequence[Any]:
    """An argument that has an array or None for each weight."""
    if values is None:
        return [None] * count
    expected = f"a tuple of {count} arrays or Nones, one for each weight"
    if not isinstance(values, (tuple, list)):
        raise TypeError(f"{name} must be {expected}, got {type(values).__name__}")
    if len(values) != count:
        raise ValueError(f"{name} has {len(values)} entries; expected {expected}")
    return values


def _projection(
    shape: tuple[int, ...], name: str, w: Any, bias_name: str, bias: Any, has_experts: bool = False
) -> Projection:
    """Checks a weight and its bias against the shape of x."""
    w = _weight(name, w)
    check_input(shape, "x", w.shape, name, has_experts)
    return Projection(w, _bias(bias_name, bias, name, w))


def check_input(
    shape: tuple[int, ...], source: str, w: tuple[int, ...], name: str, has_experts: bool = False
) -> None:
    ranks_fit = (len(shape), len(w)) == (2, 3) if has_experts else shape and len(w) == 2
    if not ranks_fit or w[-2] != shape[-1]:
        expected = "[T, K] and [G, K, N]" if has_experts else "[..., K] and [K, N]"
        raise checks.ShapeError(f"{source} has shape {shape} and {name} {w}; expected {expected}")


def _weight(name: str, w: Any) -> Any:
    return w if isinstance(w, (QuantizedArray, QuantizedWeight)) else checks.float_array(name, w)


def _bias(name: str, bias: Any, weight_name: str, w: Any) -> Any:
    if bias is None:
        return None
    bias, shape = checks.float_array(name, bias), (*w.shape[:-2], w.shape[-1])
    if bias.shape != shape:
        raise checks.ShapeError(
            f"{name} has shape {bias.shape}; expected {shape}, "
            f"one entry for each column of {weight_name}"
        )
    return bias


def _checked_residual(name: str, residual: Any, x: Any, projection: Projection) -> Any:
    if residual is None:
        return None
    residual, shape = checks.float_array(name, residual), (*x.shape[:-1], projection.w.shape[1])
    sizes = zip(reversed(residual.shape), reversed(shape), strict=False)
    if len(residual.shape) > len(shape) or any(own not in (1, size) for own, size in sizes):
        raise checks.ShapeError(
            f"{name} has shape {residual.shape}; expected it to broadcast to the result's, {shape}"
        )
    return residual
