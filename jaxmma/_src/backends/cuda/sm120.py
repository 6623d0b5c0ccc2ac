"""The sm_120, sm_121 and sm_89 product kernels."""

from jaxmma._src.backends.kernel import Kernel

KERNELS: tuple[Kernel, ...] = ()
