// Any two MX operands, on kind::mxf8f6f4.
#include "cuda/sm120/gemm.cuh"

namespace jaxmma::sm120 {

cudaError_t launch_mx_gemm(const TiledProduct& tiled, cudaStream_t stream) {
  return launch_for_elements<ptx::MmaKind::kMxF8F6F4, ScaleType::kE8M0, 4>(tiled, stream);
}

}  // namespace jaxmma::sm120
