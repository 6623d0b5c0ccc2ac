# The sm_100 kernels

# All but the GEMM itself are compiled for Hopper too, where the tests run them.
set(around_the_gemm ${JAXMMA_ARCHITECTURES})
list(FILTER around_the_gemm INCLUDE REGEX "^(90a|100|103)$")
if(around_the_gemm)
  add_kernels(sm100_kernels SOURCES ffi/cuda/sm100/*.cu ARCHITECTURES ${around_the_gemm})
endif()

if(JAXMMA_CUTLASS_INCLUDE_DIR)
  # The family target serves sm_100 and sm_103. Before it, nvcc knew only the first.
  set(family 100f)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.9)
    set(family 100a)
  endif()
  add_kernels(sm100_gemms SOURCES ffi/cuda/sm100/gemm/*.cu ARCHITECTURES ${family})
  target_include_directories(sm100_gemms SYSTEM PRIVATE "${JAXMMA_CUTLASS_INCLUDE_DIR}")
  # At its usual levels, ptxas overlaps so many loads from tensor memory that these two spill.
  set_source_files_properties(ffi/cuda/sm100/gemm/grouped_block_fp8.cu
    PROPERTIES COMPILE_OPTIONS -Xptxas=-O2,--register-usage-level=0)
  target_compile_definitions(_cuda PRIVATE JAXMMA_HAS_SM100)

  # One of these runs for each 8 GiB of memory. Only Ninja has job pools.
  cmake_host_system_information(RESULT mebibytes QUERY TOTAL_PHYSICAL_MEMORY)
  math(EXPR jobs "${mebibytes} / 8192")
  if(jobs LESS 1)
    set(jobs 1)
  endif()
  set_property(GLOBAL APPEND PROPERTY JOB_POOLS cutlass=${jobs})
  set_property(TARGET sm100_gemms PROPERTY JOB_POOL_COMPILE cutlass)
endif()
