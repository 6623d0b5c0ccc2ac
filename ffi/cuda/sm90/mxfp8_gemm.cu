// The Hopper GEMM on MXFP8, as it is stored.
#include "cuda/sm90/gemm.cuh"

namespace jaxmma::sm90 {

cudaError_t launch_mxfp8_gemm(const MxLayer& product, Tiling tiling, cudaStream_t stream) {
  constexpr Promotion kMx = Promotion::kMxScales;
  const Groups& groups = product.groups;
  return groups ? launch_widths<Fp8, kMx, Work::kGrouped>(GroupedWidths<false>{}, product.layer,
                                                          groups, tiling, stream, product.scales)
                : launch_widths<Fp8, kMx, Work::kDense>(MxWidths{}, product.layer, groups, tiling,
                                                        stream, product.scales);
}

}  // namespace jaxmma::sm90
