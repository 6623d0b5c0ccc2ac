# jaxmma._cpu

if(MSVC)
  message(STATUS "jaxmma: no CPU kernels, which need the vector extensions of GCC or Clang")
  install(CODE "")
  return()
endif()

file(GLOB cpu_sources CONFIGURE_DEPENDS ffi/cpu/*.cc)
nanobind_add_module(_cpu NOMINSIZE NB_SUPPRESS_WARNINGS ${cpu_sources})
target_include_directories(_cpu PRIVATE ffi)
target_include_directories(_cpu SYSTEM PRIVATE "${JAXMMA_FFI_INCLUDE_DIR}")
target_compile_definitions(_cpu PRIVATE JAXMMA_JAXLIB_VERSION="${JAXMMA_JAXLIB_VERSION}")
# The quantizer is exact to the bit, so products and sums stay apart. Nothing reads the exception
# flags, and the compiler must know that to vectorize the codecs' branches.
target_compile_options(_cpu PRIVATE -Wall -Wextra -ffp-contract=off -fno-trapping-math)
install(TARGETS _cpu LIBRARY DESTINATION jaxmma)

option(JAXMMA_SANITIZE "Build the CPU module with AddressSanitizer and UBSan" OFF)
if(JAXMMA_SANITIZE)
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  target_compile_options(_cpu PRIVATE ${sanitizers} -Og -g1)
  target_link_options(_cpu PRIVATE ${sanitizers})
endif()
