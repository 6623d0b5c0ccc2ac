"""Loads the compiled CUDA module, and registers its handlers if that is safe."""

import dataclasses
import importlib
import re
import warnings
from types import ModuleType

import jax
import jaxlib.version

from jaxmma._src.backends.target import Target

OLDEST_CAPABILITY = 80


@dataclasses.dataclass(frozen=True)
class Library:
    """The architectures whose kernels can be called, or the reason that none can."""

    architectures: tuple[str, ...] = ()
    failure: str | None = None
    handlers: tuple[str, ...] = ()

    def refusal(self, target: Target) -> str | None:
        """Why the portable kernels cannot run on a CUDA target."""
        if self.failure is not None:
            return self.failure
        # A plain architecture comes with PTX, which newer GPUs compile when they load it.
        for name in self.architectures:
            built = int(name.rstrip("a"))
            if built == target.capability or (name.isdigit() and built < target.capability):
                return None
        return not_built(target)


def not_built(target: Target) -> str:
    name = "90a" if target.capability == 90 else target.capability
    return (
        f"this build of jaxmma has no kernels for {target}; "
        f"reinstall it with JAXMMA_CUDA_ARCHS={name}"
    )


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def _incompatibility(module: ModuleType) -> str | None:
    installed = jaxlib.version.__version__
    if _release(installed) < _release(module.jaxlib_version):
        return (
            f"jaxlib {installed} is older than the {module.jaxlib_version} that jaxmma was built "
            "against; upgrade jaxlib"
        )
    # Minor versions are compatible with each other. Zero means that there is no driver.
    driver, runtime = module.driver_version() // 1000, module.runtime_version // 1000
    if 0 < driver < runtime:
        return (
            f"the NVIDIA driver supports CUDA {driver}, and jaxmma was built with CUDA {runtime}; "
            f"upgrade the driver, or reinstall jaxmma with a CUDA {driver} nvcc on the PATH"
        )
    return None


def load() -> Library:
    """Checks first: after a bad registration, JAX cannot start its GPU backend at all."""
    try:
        module = importlib.import_module("jaxmma._cuda")
    except ModuleNotFoundError:
        return Library()
    except ImportError as error:
        failure: str | None = f"the CUDA module does not load ({error}); reinstall jaxmma"
    else:
        failure = _incompatibility(module)
    if failure is not None:
        warnings.warn(f"jaxmma will use XLA: {failure}", RuntimeWarning, stacklevel=2)
        return Library(failure=failure)
    for name, handler in module.handlers().items():
        jax.ffi.register_ffi_target(name, handler, platform="CUDA")
    return Library(tuple(module.architectures.split(",")), handlers=tuple(module.handlers()))


LIBRARY = load()
