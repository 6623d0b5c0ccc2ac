// What a consumer warp needs for the steps in which MXFP8 scales are mixed: where those are, and
// each row's and column's own scales.
#pragma once

#include "cuda/sm90/gemm_config.cuh"

namespace jaxmma::sm90 {

template <class Config>
class MixedSteps {
  static constexpr int kPerWord = MxScales::kStepsPerWord;

 public:
  // The four scale bytes of a thread's two rows, and of the four columns of each panel that it
  // fetches for its warp.
  struct Runs {
    uint32_t rows[2];
    uint2 columns[Config::kPanels][2];
  };

  // Reads the runs of the steps from `first` on.
  class Reader {
   public:
    __device__ __forceinline__ Reader(const MixedSteps& steps, int first)
        : lhs_(steps.lhs().runs_at(steps.origin_.lhs_matrix, first)),
          lhs_rows_(steps.lhs().rows()),
          rhs_rows_(steps.rhs(0).rows()),  // A gate has as many as its partner.
          row_(steps.origin_.row + Config::Sums::row(0, 0)) {
      const uint32_t lane = threadIdx.x % 32;
#pragma unroll
      for (int panel = 0; panel < Config::kPanels; ++panel) {
        rhs_[panel] = steps.rhs(panel).runs_at(steps.origin_.rhs_matrix, first);
        // Past the edge, there must still be room for the second pair.
        columns_[panel] =
            min(steps.first_column(panel) + lane / 4 * 16 + lane % 4 * 2, rhs_rows_ - 10);
      }
    }

    __device__ __forceinline__ Runs read(uint32_t step) const {
      Runs runs;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        runs.rows[i] = *row(step, i);
#pragma unroll
        for (int panel = 0; panel < Config::kPanels; ++panel)
          runs.columns[panel][i] = *pair(step, panel, i);
      }
      return runs;
    }

    // Brings those into L1. Neighbouring lanes share their sectors, and so the work.
    __device__ __forceinline__ void prefetch(uint32_t step) const {
      ptx::prefetch_l1(row(step, threadIdx.x % 2));
#pragma unroll
      for (int panel = 0; panel < Config::kPanels; ++panel)
        ptx::prefetch_l1(pair(step, panel, threadIdx.x % 2));
    }

   private:
    __device__ const uint32_t* row(uint32_t step, uint32_t i) const {
      return (lhs_ + uint64_t(step) * lhs_rows_) + min(row_ + 8 * i, lhs_rows_ - 1);
    }
    __device__ const uint2* pair(uint32_t step, int panel, uint32_t i) const {
      return reinterpret_cast<const uint2*>((rhs_[panel] + uint64_t(step) * rhs_rows_) +
                                            columns_[panel] + 8 * i);
    }

    const uint32_t *lhs_, *rhs_[Config::kPanels];
    uint32_t lhs_rows_, rhs_rows_, row_, columns_[Config::kPanels];
  };

  // Up to 32 mixed steps in a row, with a bit for each.
  struct Stretch {
    int count;
    uint32_t all_by_blocks;
    uint32_t some_by_blocks;  // Some rows of lhs, or all.
  };

  // `origin` is that of the warp, which is `offset` rows below the CTA's.
  __device__ __forceinline__ MixedSteps(const GemmArguments<Config>& arguments,
                                        const PartTile& origin, uint32_t offset)
      : arguments_(arguments), origin_(origin), top_(origin.row - offset) {}

  // The first mixed step from `step` on, or `end` if there is none before it.
  __device__ __forceinline__ int find(int step, int end) const {
    const int last = (end - 1) / kPerWord;
#pragma unroll 1
    for (int first = step / kPerWord; first <= last; first += 32) {
      const int word = min(first + int(threadIdx.x % 32), last),
                passed = max(step - word * kPerWord, 0);
      const uint32_t mixing = load_mixing<uint32_t>(word) >> 8 * passed << 8 * passed;
      const int found =
          __reduce_min_sync(kWholeWarp, mixing ? word * kPerWord + (__ffs(mixing) - 1) / 8 : end);
      if (found < end) return found;
    }
    return end;
  }

  __device__ __forceinline__ Stretch stretch(int first, int end) const {
    const int step = first + threadIdx.x % 32;
    const uint32_t loaded = load_mixing<uint8_t>(min(step, end - 1)),
                   mixing = step < end ? loaded : 0;
    return {__clz(__brev(__ballot_sync(kWholeWarp, mixing == 0))),
            __ballot_sync(kWholeWarp, mixing & kRhsBlocks),
            __ballot_sync(kWholeWarp, mixing & (kRhsBlocks | kLhsBlocks))};
  }

  __device__ __forceinline__ static float scale(uint32_t run, int block) {
    return decode_e8m0(run >> 8 * block & 0xFF);
  }

 private:
  static_assert(Config::kPromotion != Promotion::kMxScales || kBlockK % Config::kPanel == 0,
                "a panel lies in one band");

  __device__ const MxScales& lhs() const { return arguments_.scales.of[origin_.part][0]; }
  __device__ const MxScales& rhs(int panel) const {
    return arguments_.scales.of[arguments_.gated() ? panel : origin_.part][1];
  }
  __device__ uint32_t first_column(int panel) const {
    return origin_.column + (arguments_.gated() ? 0 : panel * Config::kPanel);
  }

  // Over all the bands that the CTA's tile touches, so that its warps agree.
  template <class T>
  __device__ __forceinline__ uint32_t load_mixing(uint32_t index) const {
    auto load = [&](const MxScales& scales, int matrix, uint32_t row) -> uint32_t {
      const uint8_t* bytes = scales.mixing_at(matrix, min(row / kBlockK, scales.bands - 1));
      return reinterpret_cast<const T*>(bytes)[index];
    };
    uint32_t mixing = load(lhs(), origin_.lhs_matrix, top_) |
                      load(lhs(), origin_.lhs_matrix, top_ + kTileRows - 1);
#pragma unroll
    for (int panel = 0; panel < Config::kPanels; ++panel)
      mixing |= load(rhs(panel), origin_.rhs_matrix, first_column(panel));
    return mixing;
  }

  const GemmArguments<Config>& arguments_;
  const PartTile& origin_;
  const uint32_t top_;
};

}  // namespace jaxmma::sm90
