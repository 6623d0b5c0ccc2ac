// FP8 operands with float32 scales, on kind::f8f6f4.
#include "cuda/sm120/gemm.cuh"

namespace jaxmma::sm120 {

cudaError_t launch_fp8_gemm(const TiledProduct& tiled, cudaStream_t stream) {
  return launch_for_elements<ptx::MmaKind::kF8F6F4, ScaleType::kNone, 8>(tiled, stream);
}

}  // namespace jaxmma::sm120
