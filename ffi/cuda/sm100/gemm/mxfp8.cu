// The MXFP8 GEMM.
#include "cuda/sm100/gemm/launch.cuh"

namespace jaxmma::sm100 {

template cudaError_t launch_gemm<Kind::kMxfp8>(const Gemm&, cudaStream_t);

}  // namespace jaxmma::sm100
