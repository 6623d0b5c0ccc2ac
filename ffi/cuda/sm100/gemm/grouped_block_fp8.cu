// The grouped GEMMs for block FP8. They share most of their templates, and so compile faster here.
#include "cuda/sm100/gemm/grouped_launch.cuh"

namespace jaxmma::sm100 {

template cudaError_t launch_grouped_gemm<Kind::kBlockFp8>(const GemmList&, cudaStream_t);
template cudaError_t launch_grouped_gemm<Kind::kRowBlockFp8>(const GemmList&, cudaStream_t);

}  // namespace jaxmma::sm100
