// A consumer warp of the Hopper GEMM: it multiplies, promotes and stores 16 rows of each tile.
#pragma once

#include "cuda/epilogue/layer_epilogue.cuh"
#include "cuda/epilogue/post_scales.cuh"
#include "cuda/epilogue/quantized_store.cuh"
#include "cuda/epilogue/tma_store.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/gemm_config.cuh"
#include "cuda/sm90/mixed_steps.cuh"
#include "cuda/sm90/step_scales.cuh"

namespace jaxmma::sm90 {

template <class Config>
class Consumer {
  using Sums = typename Config::Sums;
  using Scales = StepScales<Config>;
  using LhsTile = typename Config::Input::LhsTile;
  using RhsTile = typename Config::Input::RhsTile;
  using PanelSums = float[Config::kPanel / 2];
  using Mixed = MixedSteps<Config>;
  static constexpr bool kMx = Config::kPromotion == Promotion::kMxScales;

 public:
  __device__ Consumer(const GemmArguments<Config>& arguments, typename Config::Storage& shared,
                      int warp)
      : arguments_(arguments),
        shared_(shared),
        warp_(warp),
        worker_(arguments),
        lhs_(shared.lhs[0] + warp / 4 * 64 * 8),
        rhs_(shared.rhs[0]) {}

  __device__ __forceinline__ void run() {
    TileStore store(shared_.stores[warp_]);
    for (uint32_t index = worker_.first; index < worker_.end; index += worker_.stride) {
      if constexpr (Config::kLayer) {
        make_layer_tile(index, store);
      } else {
        make_tile(index, store);
      }
    }
    store.drain();
  }

 private:
  // The top left of the warp's rows.
  __device__ __forceinline__ PartTile locate(uint32_t index) const {
    PartTile origin = worker_.tile(arguments_, index);
    origin.row += warp_ * 16;
    return origin;
  }

  // Whether all of the warpgroup's rows lie past the end of their group.
  __device__ __forceinline__ bool is_idle(const PartTile& origin) const {
    return Config::kGrouped &&
           __any_sync(kWholeWarp, origin.row - warp_ % 4 * 16 >= origin.end_row);
  }

  // The power that it saves raises the clock for the others.
  __device__ __forceinline__ void pass_over(const PartTile& origin) {
    int steps = 0;
    for (int term = 0; term < arguments_.terms(); ++term)
      steps += Steps<Config>(arguments_.maps[term], origin).count;
#pragma unroll 1
    for (; steps > 0; --steps, ring_.advance(Config::kStages)) {
      shared_.full[ring_.stage].wait(ring_.parity);
      __syncwarp();
      release(ring_.stage);
    }
  }

  __device__ __forceinline__ void make_tile(uint32_t index, TileStore& store) {
    const Product& product = arguments_.layer.parts[0];
    const PartTile origin = locate(index);
    if (is_idle(origin)) return pass_over(origin);
    const Steps<Config> steps(arguments_.maps[0], origin);
    Sums total{};
    PostScales<Sums> post_scale;
    // Post-scales load early to hide the latency, unless promotion needs the registers.
    if constexpr (kMx) {
      accumulate_mx(total, origin, steps, store);
    } else if constexpr (Config::kScaled || Config::kPromotion == Promotion::kSeldom) {
      if constexpr (Config::kScaled) next_scales_ = scales_.start(arguments_, origin, steps);
      accumulate(total, steps.count);
      post_scale.load(product, origin);
    } else {
      post_scale.load(product, origin);
      accumulate(total, steps.count);
    }
    if constexpr (!kMx) post_scale.apply(product, total);
    store.store(arguments_, total, origin);
  }

  __device__ __forceinline__ void make_layer_tile(uint32_t index, TileStore& store) {
    const Layer& layer = arguments_.layer;
    PartTile origin = locate(index);
    if (is_idle(origin)) return pass_over(origin);
    prefetch_residual<Sums>(layer, origin);
    Sums total{};
#pragma unroll 1
    for (;; ++origin.part) {
      const Steps<Config> steps(arguments_.maps[origin.part], origin);
      if constexpr (kMx) {
        accumulate_mx(total, origin, steps, store);
      } else {
        next_scales_ = scales_.start(arguments_, origin, steps);
        accumulate_with_promotion<Element::kE4M3, Element::kE4M3>(total, steps.count);
      }
      if (origin.part + 1 >= arguments_.terms()) break;
    }
    if constexpr (Config::kWidth == kGatedWidth) {
      if (layer.gated()) {
        const BlockSums hidden = apply_gate(total, layer, origin);
        const bool quantizes = !kMx && layer.quantized.codes;
        return quantizes ? store_quantized(hidden, layer, origin, origin.end_row)
                         : store.store(arguments_, hidden, origin);
      }
    }
    if (layer.has_epilogue) apply_epilogue(total, layer, origin.part, origin);
    store.store(arguments_, total, origin);
  }

  __device__ __forceinline__ void accumulate(Sums& total, int steps) {
    constexpr Element kE4M3 = Element::kE4M3, kE5M2 = Element::kE5M2;
    const bool lhs_e4m3 = arguments_.layer.parts[0].lhs.encoding.element == kE4M3;
    const bool rhs_e4m3 = arguments_.layer.parts[0].rhs.encoding.element == kE4M3;
    if constexpr (Config::kPromotion == Promotion::kNone) {
      accumulate_in_place(total, steps);
    } else if constexpr (Config::kPromotion == Promotion::kSeldom) {
      accumulate_in_stretches(total, steps);
    } else if constexpr (Config::Input::kBytes == 2) {
      accumulate_with_promotion<Element::kBfloat16, Element::kBfloat16>(total, steps);
    } else if (lhs_e4m3 && rhs_e4m3) {
      accumulate_with_promotion<kE4M3, kE4M3>(total, steps);
    } else if (lhs_e4m3) {
      accumulate_with_promotion<kE4M3, kE5M2>(total, steps);
    } else if (rhs_e4m3) {
      accumulate_with_promotion<kE5M2, kE4M3>(total, steps);
    } else {
      accumulate_with_promotion<kE5M2, kE5M2>(total, steps);
    }
  }

  // Both CTAs of a cluster write to a stage, so both are told.
  __device__ __forceinline__ void release(int stage) {
    if (threadIdx.x % 32 < arguments_.cluster) shared_.empty[stage].arrive_in_cta(threadIdx.x % 32);
  }

  __device__ LhsTile lhs_tile() const {
    return lhs_.advanced(ring_.stage * kTileRows * kStepBytes);
  }
  __device__ RhsTile rhs_tile() const {
    return rhs_.advanced(ring_.stage * Config::kWidth * kStepBytes);
  }

  // A wide tile leaves no room for a second set of float32 sums. So between stretches of K, the top
  // 16 bits of each sum move to half a register, and the tensor cores go on from the exact rest.
  __device__ __forceinline__ void accumulate_in_stretches(Sums& total, int steps) {
    constexpr int kStretch = kLongestUnpromotedK / Steps<Config>::kLength;
    float (&sums)[Sums::kPerBand] = total.values[0];
    uint32_t tops[Sums::kPerBand / 2] = {};
    ptx::pin(sums);
#pragma unroll 1
    for (int left = steps; left > 0; left -= kStretch) {
      accumulate_in_place(total, min(left, kStretch));
      const uint32_t moved = left > kStretch ? 0xFFFF0000 : 0;
#pragma unroll
      for (int i = 0; i < Sums::kPerBand; i += 2) {
        const uint32_t low = move_top(sums[i], tops[i / 2] << 16, moved),
                       high = move_top(sums[i + 1], tops[i / 2] & 0xFFFF0000, moved);
        tops[i / 2] = high | low >> 16;
      }
      ptx::pin(sums);
    }
  }

  // Adds the earlier top to a sum, then takes the bits of `mask` out of it and returns them.
  __device__ __forceinline__ static uint32_t move_top(float& sum, uint32_t earlier, uint32_t mask) {
    const float whole = sum + __uint_as_float(earlier);
    const uint32_t top = isfinite(whole) ? __float_as_uint(whole) & mask : 0;
    sum = whole - __uint_as_float(top);
    return top;
  }

  // Keeps one step in flight.
  __device__ __forceinline__ void accumulate_in_place(Sums& total, int steps) {
    int previous = -1;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring_.advance(Config::kStages)) {
      shared_.full[ring_.stage].wait(ring_.parity);
      ptx::wgmma_tile<Element::kBfloat16, Element::kBfloat16>(total.values[0], lhs_tile(),
                                                              rhs_tile(), true);
      ptx::wgmma_wait_group<1>();
      if (previous >= 0) release(previous);
      previous = ring_.stage;
    }
    ptx::wgmma_wait_group<0>();
    ptx::pin(total.values[0]);
    release(previous);
  }

  // While one warpgroup promotes, the other has the tensor cores, and its turn is barely long
  // enough. So all that the next step needs is fetched while this one's last panel is multiplied.
  template <Element kLhs, Element kRhs>
  __device__ __forceinline__ void accumulate_with_promotion(Sums& total, int steps) {
    constexpr bool kReadsStage = Config::kPromotion == Promotion::kColumnScales;
    shared_.full[ring_.stage].wait(ring_.parity);
    LhsTile lhs = lhs_tile();
    RhsTile rhs = rhs_tile();
#pragma unroll 1
    for (int first = 0; first < steps; first += Scales::kPeriod) {
#pragma unroll
      for (int i = 0; i < Scales::kPeriod; ++i) {
        if (first + i >= steps) break;
        const typename Scales::Step scales = next_scales_;
        const int stage = ring_.stage;
#pragma unroll
        for (int panel = 0; panel < Config::kPanels; ++panel) {
          const bool last = panel == Config::kPanels - 1;
          PanelSums partial;
          ptx::wgmma_tile<kLhs, kRhs>(partial, lhs,
                                      rhs.advanced(panel * Config::kPanel * kStepBytes), false);
          if (last) {
            if constexpr (Config::kScaled) next_scales_ = scales_.take(i);
            ring_.advance(Config::kStages);
            lhs = lhs_tile(), rhs = rhs_tile();
            if (first + i + 1 < steps) shared_.full[ring_.stage].wait(ring_.parity);
            // After the wait, or the compiler loads into spare registers and stalls to copy them.
            if (Config::kScaled && i == Scales::kPeriod - 1) scales_.load(first + i + 2, steps);
          }
          ptx::wgmma_wait_group<0>();
          if (last && !kReadsStage) release(stage);
          promote(partial, scales, stage, panel, total);
        }
        if constexpr (kReadsStage) {
          __syncwarp();
          release(stage);
        }
      }
    }
  }

  __device__ __forceinline__ void promote(PanelSums& partial, const typename Scales::Step& scales,
                                          int stage, int panel, Sums& total) const {
    ptx::pin(partial);
#pragma unroll
    for (int j = 0; j < Config::kPanel / 2; ++j) {
      const int i = panel * Config::kPanel / 2 + j;
      float factor = Config::kScaled ? scales.factor(i) : 1.0f;
      if constexpr (Config::kPromotion == Promotion::kColumnScales)
        factor *= column_scale(shared_.column_scales[stage], i);
      total.values[0][i] += factor * partial[j];
    }
  }

  // That of accumulator i. A vector holds a lane's four of 16 columns.
  __device__ __forceinline__ static float column_scale(const float4* scales, int i) {
    const float4 columns = scales[i / 8 * 4 + threadIdx.x % 4];
    return i & 4 ? (i % 2 ? columns.w : columns.z) : (i % 2 ? columns.y : columns.x);
  }

  // Stretches of block FP8 take turns with stretches of mixed steps.
  __device__ __forceinline__ void accumulate_mx(Sums& total, const PartTile& origin,
                                                Steps<Config> steps, TileStore& store) {
    const Mixed mixed(arguments_, origin, warp_ * 16);
    const int end = steps.first + steps.count;
#pragma unroll 1
    for (int step = steps.first; step < end;) {
      next_scales_ = scales_.start(arguments_, origin, {step, end - step});
      const int count = mixed.find(step, end) - step;
      if (step + count < end) typename Mixed::Reader(mixed, step + count).prefetch(0);
      if (count > 0) accumulate_with_promotion<Element::kE4M3, Element::kE4M3>(total, count);
      step += count;
      if (step < end) step += accumulate_mixed(total, mixed, step, end, store.lend());
    }
  }

  // Returns how many steps it took. Summing by blocks changes the last bits, so a row of
  // lhs is not made to by its neighbours: a causal model must stay causal.
  __device__ __forceinline__ int accumulate_mixed(Sums& total, const Mixed& mixed, int step,
                                                  int end, float4* scratch) {
    const typename Mixed::Stretch stretch = mixed.stretch(step, end);
    const typename Mixed::Reader reader(mixed, step);
#pragma unroll 1
    for (int i = 0; i < stretch.count; ++i) {
      const typename Mixed::Runs runs = reader.read(i);
      if (i + 1 < stretch.count) reader.prefetch(i + 1);
      const bool all_by_blocks = stretch.all_by_blocks >> i & 1,
                 some_by_blocks = stretch.some_by_blocks >> i & 1;
      shared_.full[ring_.stage].wait(ring_.parity);
      if (!all_by_blocks)
        add_blocks<4>(total, runs, 0, scratch, [](uint32_t run) { return !has_mixed_blocks(run); });
#pragma unroll 1
      for (int block = 0; block < (some_by_blocks ? 4 : 0); ++block) {
        add_blocks<1>(total, runs, block, scratch,
                      [&](uint32_t run) { return all_by_blocks || has_mixed_blocks(run); });
      }
      release(ring_.stage);
      ring_.advance(Config::kStages);
    }
    return stretch.count;
  }

  // Adds kCount of the stage's MX blocks under the first one's scales, in the rows that it `takes`.
  template <int kCount, class Takes>
  __device__ __forceinline__ void add_blocks(Sums& total, const typename Mixed::Runs& runs,
                                             int first, float4* scratch, Takes takes) {
    auto row_scale = [&](uint32_t run) { return takes(run) ? Mixed::scale(run, first) : 0; };
    const float rows[] = {row_scale(runs.rows[0]), row_scale(runs.rows[1])};
    const bool takes_any = __any_sync(kWholeWarp, rows[0] != 0 || rows[1] != 0);
    const uint32_t offset = first * kStepBytes / 4;
#pragma unroll
    for (int panel = 0; panel < Config::kPanels; ++panel) {
      PanelSums partial;
      ptx::wgmma_tile<Element::kE4M3, Element::kE4M3, kCount>(
          partial, lhs_tile().advanced(offset),
          rhs_tile().advanced(panel * Config::kPanel * kStepBytes + offset), false);
      const auto [low, high] = runs.columns[panel];
      const float4 columns{Mixed::scale(low.x, first), Mixed::scale(low.y, first),
                           Mixed::scale(high.x, first), Mixed::scale(high.y, first)};
      const float common = __shfl_sync(kWholeWarp, columns.x, 0);
      const bool alike = __all_sync(kWholeWarp, columns.x == common && columns.y == common &&
                                                    columns.z == common && columns.w == common);
      __syncwarp();
      scratch[threadIdx.x % 32] = columns;
      __syncwarp();
      ptx::wgmma_wait_group<0>();
      ptx::pin(partial);
      auto add = [&](auto column) {
#pragma unroll
        for (int j = 0; j < Config::kPanel / 2; ++j)
          total.values[0][panel * Config::kPanel / 2 + j] +=
              rows[j / 2 % 2] * column(j) * partial[j];
      };
      if (takes_any && alike) {
        add([&](int) { return common; });
      } else if (takes_any) {
        add([&](int j) { return column_scale(scratch, j); });
      }
    }
  }

  const GemmArguments<Config>& arguments_;
  typename Config::Storage& shared_;
  const int warp_;
  const Worker<Config> worker_;
  const LhsTile lhs_;  // Of the first stage.
  const RhsTile rhs_;
  ptx::RingPosition ring_;
  Scales scales_;
  typename Scales::Step next_scales_;
};

}  // namespace jaxmma::sm90
