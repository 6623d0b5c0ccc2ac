"""The CPU product kernels."""

from jaxmma._src.backends.kernel import Kernel

KERNELS: tuple[Kernel, ...] = ()
