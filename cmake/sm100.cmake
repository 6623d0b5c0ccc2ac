# The sm_100 kernels
