"""The sm_100 and sm_103 product kernels."""

from jaxmma._src.backends.kernel import Kernel

KERNELS: tuple[Kernel, ...] = ()
