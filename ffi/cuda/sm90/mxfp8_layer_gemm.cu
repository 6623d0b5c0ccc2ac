// The Hopper GEMM for a whole layer of MXFP8 operands.
#include "cuda/sm90/gemm.cuh"

namespace jaxmma::sm90 {

cudaError_t launch_mxfp8_layer(const MxLayer& layer, Tiling tiling, cudaStream_t stream) {
  constexpr Promotion kMx = Promotion::kMxScales;
  const Groups& groups = layer.groups;
  return groups ? launch_widths<Fp8, kMx, Work::kGroupedLayer>(LayerWidths{}, layer.layer, groups,
                                                               tiling, stream, layer.scales)
                : launch_widths<Fp8, kMx, Work::kLayer>(LayerWidths{}, layer.layer, groups, tiling,
                                                        stream, layer.scales);
}

}  // namespace jaxmma::sm90
