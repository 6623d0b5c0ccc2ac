"""`autocast`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, ParamSpec, TypeVar

import jax

from jaxmma._src.core.filters import Filter, selector
from jaxmma._src.core.recipe import Recipe
from jaxmma._src.interop import tracing
from jaxmma._src.interop.explanation import Explanation, nothing_selected
from jaxmma._src.interop.rewrite import Rewrite
from jaxmma._src.interop.tracing import Analysis, Arguments, Skeleton, is_quantized
from jaxmma._src.interop.uses import Use

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


class Autocast(Generic[_Parameters, _Result]):
    """What `autocast` returns."""

    def __init__(
        self,
        fn: Callable[_Parameters, _Result],
        recipe: Recipe | None,
        numbers: tuple[int, ...],
        filter: Filter | None,
    ) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._recipe, self._numbers, self._filter = fn, recipe, numbers, filter
        self._select = None if filter is None else selector(filter)

        def traced(arrays: list[jax.Array], skeleton: Skeleton) -> tuple[list[jax.Array], Skeleton]:
            arguments = skeleton.join(arrays)
            *results, uses = tracing.run(fn, arguments, numbers, self._select, Rewrite(recipe))
            self._require_work(arguments, uses)
            return Skeleton.split(results)

        traced.__name__ = traced.__qualname__ = getattr(fn, "__name__", type(fn).__name__)
        self._traced = jax.jit(traced)

    def __call__(self, *args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        self._require_weights(args)
        arrays, skeleton = self._traced(*Skeleton.split((args, kwargs)))
        result: _Result
        result, changed = skeleton.join(arrays)
        variables = tracing.variables((args, kwargs)) if changed else []
        for number, value in changed.items():
            variables[number].set_raw_value(value)
        return result

    def explain(self, *args: Any, **kwargs: Any) -> Explanation:
        """A table of each product's weight, shape, formats and kernel, or of why it was left.

        It takes the function's arguments, whose arrays may be abstract, and computes nothing.
        """
        self._require_weights(args)
        rewrite = Rewrite(self._recipe, explaining=True)
        return Explanation.of(
            tracing.analyze(self._fn, (args, kwargs), self._numbers, self._select, rewrite)
        )

    def _require_weights(self, args: Sequence[object]) -> None:
        if max(self._numbers) >= len(args):
            raise TypeError(
                f"weights numbers argument {max(self._numbers)}, but the call has {len(args)} "
                "positional arguments; expected the parameters to be passed by position"
            )

    def _require_work(self, arguments: Arguments, uses: Sequence[Use]) -> None:
        leaves = jax.tree.leaves(arguments, is_quantized)
        if self._recipe is None and not any(map(is_quantized, leaves)):
            raise ValueError(
                "recipe is None and no argument holds a quantized leaf, so autocast has nothing to "
                "do; expected a recipe, or parameters from jaxmma.quantize_weights"
            )
        chooses = self._recipe is not None or self._filter is not None
        if chooses and not any(use.selected for use in uses):
            raise nothing_selected(Analysis.of(arguments, self._numbers, uses), self._filter)


def autocast(
    fn: Callable[_Parameters, _Result],
    recipe: str | Recipe | None = None,
    *,
    weights: int | Sequence[int] = 0,
    filter: Filter | None = None,
) -> Autocast[_Parameters, _Result]:
    """Makes a function multiply by its weights in low precision, without editing it.

    Each `dot_general` or `ragged_dot` of a weight and another value becomes jaxmma's product.
    Quantized leaves among the arguments look like float arrays to `fn`, and products read them
    packed. To train, differentiate the result. Its `explain` method takes the same arguments, and
    says what became of each product.

    Args:
      fn: A function that `jax.jit` could trace. Leaves that are not arrays pass through.
      recipe: A `Recipe` or a preset's name. Without one, only quantized leaves are affected.
      weights: The number of the positional argument that holds the parameters, or several.
      filter: The weights that get the recipe: a regular expression that is searched for in each
        one's dotted path, or a function of the path and the leaf. By default, those whose product
        has K and N of 128 or more.

    >>> import jax, jax.numpy as jnp
    >>> def loss(params, x):
    ...     return jnp.mean(x @ params["kernel"])
    >>> params, x = {"kernel": jnp.ones((128, 256))}, jnp.ones((4, 128))
    >>> value, gradients = jax.value_and_grad(autocast(loss, "mxfp8"))(params, x)
    >>> float(value), gradients["kernel"].shape
    (128.0, (128, 256))
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {type(fn).__name__}")
    numbers = tuple(weights) if isinstance(weights, Sequence) else (weights,)
    if not numbers or not all(type(number) is int and number >= 0 for number in numbers):
        raise TypeError(
            f"weights must be the number of a positional argument, or several, got {weights!r}"
        )
    if recipe is not None:  # The rewrite finds the side of each weight itself.
        recipe = dataclasses.replace(Recipe.named(recipe), weight_side="rhs")
    return Autocast(fn, recipe, numbers, filter)
