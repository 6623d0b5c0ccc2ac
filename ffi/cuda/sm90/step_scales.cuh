// The float32 block scales of the Hopper GEMM, read in the order that checkpoints store them.
#pragma once

#include "cuda/sm90/gemm_config.cuh"

namespace jaxmma::sm90 {

// Stands in for absent scales, which keeps branches out of the loads.
static __device__ float kNoScale = 1;

// A row's scales, one for each step. Blocks are 1 or 128 rows high.
__device__ __forceinline__ const float* row_scales(const Operand& operand, int batch,
                                                   uint32_t row) {
  if (!operand.scales) return &kNoScale;
  const int block = operand.clamp(row) >> (operand.encoding.block_rows == 1 ? 0 : 7);
  return static_cast<const float*>(operand.scales) +
         (int64_t(batch) * operand.scale_rows + block) * operand.scale_columns;
}

// A consumer warp's scales: those of a thread's two rows, then an rhs scale for each group of
// columns. The four lanes that share a row load four steps of each, and hand them round by
// shuffles.
template <class Config>
class StepScales {
  static constexpr int kGroupWidth = Config::kWidth % 128 == 0 ? 128 : 64;
  static constexpr int kGroups = Config::kSquareScales ? Config::kWidth / kGroupWidth : 0;
  static constexpr int kCount = 2 + kGroups;

 public:
  static constexpr int kPeriod = 4;

  struct Step {
    float scales[kCount];

    // The factor for accumulator i.
    __device__ float factor(int i) const {
      if constexpr (kGroups == 0) return scales[i / 2 % 2];
      return scales[i / 2 % 2] * scales[2 + 2 * i / kGroupWidth];
    }
  };

  // Returns step 0, and loads the period from step 1.
  __device__ __forceinline__ Step start(const GemmArguments<Config>& arguments,
                                        const PartTile& origin, Steps<Config> steps) {
    const Product* parts = arguments.layer.parts;
    const Operand& lhs = parts[origin.part].lhs;
    constexpr bool kBothScaled = Config::kLayer || Config::kPromotion == Promotion::kMxScales;
    has_lhs_ = kBothScaled || lhs.scales, has_rhs_ = kBothScaled || parts[0].rhs.scales;
    auto of_columns = [&](int group) {
      const bool gated = arguments.gated();
      return row_scales(parts[gated ? group : origin.part].rhs, origin.rhs_matrix,
                        origin.column + (gated ? 0 : group * kGroupWidth));
    };
    Step first;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      sources_[i] =
          i < 2 ? row_scales(lhs, origin.lhs_matrix, origin.row + Config::Sums::row(0, 2 * i))
                : of_columns(i - 2);
      if (i < 2 ? has_lhs_ : has_rhs_) sources_[i] += steps.first;
      first.scales[i] = ptx::load_with_prefetch(sources_[i]);
    }
    load(1, steps.count);
    return first;
  }

  // Makes step `first + i` available as `take(i)`, for one period.
  __device__ __forceinline__ void load(int first, int steps) {
    const uint32_t step = min(first + int(threadIdx.x % kPeriod), steps - 1);
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      held_[i] = ptx::load_with_prefetch(sources_[i] + ((i < 2 ? has_lhs_ : has_rhs_) ? step : 0));
  }

  __device__ __forceinline__ Step take(int index) const {
    Step result;
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      result.scales[i] = __shfl_sync(kWholeWarp, held_[i], index, kPeriod);
    return result;
  }

 private:
  const float* sources_[kCount];
  float held_[kCount];
  bool has_lhs_, has_rhs_;
};

}  // namespace jaxmma::sm90
