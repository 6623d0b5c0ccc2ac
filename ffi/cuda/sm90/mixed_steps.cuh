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

  // The `Mixing` of one step.
  __device__ __forceinline__ uint32_t mixing(int step) const { return load_mixing<uint8_t>(step); }

  __device__ __forceinline__ Runs runs(int step) const {
    Runs runs;
#pragma unroll
    for (int i = 0; i < 2; ++i) runs.rows[i] = *row_run(step, Config::Sums::row(0, 2 * i));
#pragma unroll
    for (int i = 0; i < 2 * Config::kPanels; ++i) {
      const uint32_t lane = threadIdx.x % 32, column = lane / 4 * 16 + i % 2 * 8 + lane % 4 * 2;
      runs.columns[i / 2][i % 2] = *column_runs(step, i / 2, column);
    }
    return runs;
  }

  // Brings those into L1, a sector for each lane.
  __device__ __forceinline__ void prefetch(int step) const {
    const uint32_t lane = threadIdx.x % 32;
    ptx::prefetch_l1(row_run(step, lane % 16));
    ptx::prefetch_l1(column_runs(step, lane / 16 % Config::kPanels, lane % 16 * 8));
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

  __device__ const uint32_t* row_run(int step, uint32_t row) const {
    return lhs().runs_at(origin_.lhs_matrix, step) + min(origin_.row + row, lhs().rows() - 1);
  }
  __device__ const uint2* column_runs(int step, int panel, uint32_t column) const {
    const uint32_t* runs = rhs(panel).runs_at(origin_.rhs_matrix, step);
    return reinterpret_cast<const uint2*>(runs +
                                          min(first_column(panel) + column, rhs(panel).rows() - 2));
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
