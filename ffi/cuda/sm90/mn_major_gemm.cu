// The grouped Hopper GEMM on bfloat16 whose contracted axis is not the last.
#include "cuda/sm90/gemm.cuh"

namespace jaxmma::sm90 {
namespace {

template <class Input, Promotion kPromotion>
cudaError_t launch_grouped(const Product& product, const Groups& groups, Tiling tiling,
                           cudaStream_t stream) {
  return launch_widths<Input, kPromotion, Work::kGrouped>(
      GroupedWidths<false>{}, Layer::of(product), groups, tiling, stream, {});
}

}  // namespace

cudaError_t launch_mn_major_gemm(const Product& product, const Groups& groups, Tiling tiling,
                                 cudaStream_t stream) {
  if (groups.k_grouped)
    return launch_grouped<Bf16Rows, Promotion::kSeldom>(product, groups, tiling, stream);
  return product.k > kLongestUnpromotedK
             ? launch_grouped<Bf16Experts, Promotion::kSeldom>(product, groups, tiling, stream)
             : launch_grouped<Bf16Experts, Promotion::kNone>(product, groups, tiling, stream);
}

}  // namespace jaxmma::sm90
