// FP8 operands with float32 scales, on the instruction of sm_89.
#include "cuda/sm120/gemm.cuh"

namespace jaxmma::sm120 {

cudaError_t launch_sm89_gemm(const TiledProduct& tiled, cudaStream_t stream) {
  return launch_for_elements<ptx::MmaKind::kSm89, ScaleType::kNone, 8>(tiled, stream);
}

}  // namespace jaxmma::sm120
