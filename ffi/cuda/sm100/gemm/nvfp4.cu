// The NVFP4 GEMM.
#include "cuda/sm100/gemm/launch.cuh"

namespace jaxmma::sm100 {

template cudaError_t launch_gemm<Kind::kNvfp4>(const Gemm&, cudaStream_t);

}  // namespace jaxmma::sm100
