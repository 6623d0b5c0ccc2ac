// The grouped bfloat16 GEMM.
#include "cuda/sm100/gemm/grouped_launch.cuh"

namespace jaxmma::sm100 {

template cudaError_t launch_grouped_gemm<Kind::kBfloat16>(const GemmList&, cudaStream_t);

}  // namespace jaxmma::sm100
