"""Imports a compiled module, unless registering its handlers would be unsafe."""

import importlib
import re
import warnings
from collections.abc import Callable
from types import ModuleType

import jaxlib.version


def load(
    platform: str, incompatibility: Callable[[ModuleType], str | None] = lambda module: None
) -> tuple[ModuleType | None, str | None]:
    """A platform's module, or why it cannot be used. Neither, if it was not built.

    Checks first: after a bad registration, JAX cannot start that platform's backend at all.
    """
    try:
        module = importlib.import_module(f"jaxmma._{platform.lower()}")
    except ModuleNotFoundError:
        return None, None
    except ImportError as error:
        failure: str | None = f"the {platform} module does not load ({error}); reinstall jaxmma"
    else:
        failure = _older_jaxlib(module) or incompatibility(module)
    if failure is None:
        return module, None
    warnings.warn(f"jaxmma will use XLA: {failure}", RuntimeWarning, stacklevel=3)
    return None, failure


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def _older_jaxlib(module: ModuleType) -> str | None:
    installed = jaxlib.version.__version__
    if _release(installed) < _release(module.jaxlib_version):
        return (
            f"jaxlib {installed} is older than the {module.jaxlib_version} that jaxmma was built "
            "against; upgrade jaxlib"
        )
    return None
