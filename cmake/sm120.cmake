# The sm_120 kernels
