// The streaming kernel on the FP8 tensor cores: e4m3 tokens times e4m3 weights as they are (W8A8),
// or times MXFP4 weights whose scales are folded in registers (W4A8).
//
// Instruction i of a K block takes elements 8i to 8i + 7 of each of its four runs. The K block's
// sums are then promoted, times the tokens' scales.
#include "cuda/ptx/order.cuh"
#include "cuda/sm90/stream/fold_table.cuh"
#include "cuda/sm90/stream/kernel.cuh"

namespace jaxmma::sm90::stream {
namespace {

template <class C>
class Fp8Multiplier {
  using Format = typename C::Format;
  using Sums = float[C::kWidth / 2];
  static constexpr bool kFolds = Format::kElement == Element::kE2M1;

 public:
  __device__ Fp8Multiplier(const Problem& problem, typename C::Storage& shared)
      : problem_(problem), reader_(problem, shared) {}

  // A warp's own chain of instructions sets the pace, so a K block is read while the one before it
  // is promoted. A team that has two K blocks in a stage reads one further ahead, and decodes while
  // it multiplies.
  __device__ __forceinline__ void accumulate(Sums& total, uint32_t token_block, uint32_t first,
                                             uint32_t steps) {
    constexpr bool kOverlaps = C::kOwnBlocks == 2;
    const ptx::InstructionOrder order(problem_.tiling.width - C::kWidth);
    const bool checks = kFolds || problem_.has_mx_tokens();
    // The step whose second K block lies past the end, if there is one.
    const uint32_t blocks = ceil_div(problem_.product.k, kBlockK), half_step = blocks / 2 - first;
    int stage = reader_.take();
    Weights weights = decode(read(stage, 0), 0);
    Runs ahead = read(stage, C::kOwnBlocks - 1);
#pragma unroll 1
    for (uint32_t step = 0; step < steps; ++step) {
      if (kOverlaps && step == half_step && add_last_block(total, weights, stage)) break;
      int next_stage = stage;
      bool incomplete = false;
#pragma unroll
      for (int block = 0; block < C::kOwnBlocks; ++block) {
        Sums partial;
        multiply(partial, weights.tile, stage, block);
        const bool arrived = block == 0 && reader_.has_arrived();
        const Scales scales(reader_, stage, block);
        const uint32_t watched = watched_token(stage, block);
        incomplete |= weights.deepest >= kWindow;
        if constexpr (kOverlaps) {
          order.start(ahead);
          weights = decode(ahead, 0);
          order.finish(weights.tile);
        }
        if (block == 0 && step + 1 < steps) next_stage = reader_.take(arrived);
        ptx::wgmma_wait_group<0>();
        ahead = read(next_stage, block);
        scales.promote(partial, total);
        if constexpr (!kOverlaps) weights = decode(ahead, 0);
        incomplete |= watched == kWide;
      }
      if (__builtin_expect(checks && reader_.any_in_warpgroup(incomplete), false)) {
        add_the_rest(total, token_block, first + step, stage);
        // Decoding again leaves the exact route those registers.
        if constexpr (!kOverlaps) weights = decode(read(next_stage, 0), 0);
      }
      reader_.release(stage);
      stage = next_stage;
    }
  }

 private:
  // What a lane multiplies a K block's sums by.
  struct Scales {
    float tokens[C::kWidth / 4];
    float rows[2];

    __device__ __forceinline__ Scales(const StageReader<C>& reader, int stage, int block) {
      const uint4* source = reinterpret_cast<const uint4*>(reader.token_scales(stage, block));
#pragma unroll
      for (int i = 0; i < C::kWidth / 4; i += 4)
        unpack_vector<float>(source[i + reader.run()], tokens + i);
#pragma unroll
      for (int i = 0; i < 2; ++i)
        rows[i] = kFolds ? 1.0f : from_bits(reader.scale(stage, block, i));
    }

    __device__ __forceinline__ void promote(Sums& partial, Sums& total) const {
      ptx::pin(partial);
#pragma unroll
      for (int i = 0; i < C::kWidth / 2; ++i)
        total[i] += partial[i] * (tokens[i / 4 * 2 + i % 2] * rows[i / 2 % 2]);
    }
  };

  struct Weights {
    ptx::RegisterTile tile;
    int deepest;  // How many binades the lower of the lane's two blocks lies below its row's top.
  };

  // Each thread of a warpgroup looks at one token.
  __device__ uint32_t watched_token(int stage, int block) const {
    return to_bits(reader_.token_scales(stage, block)[threadIdx.x % 128 % C::kWidth]);
  }

  struct Runs {
    Run<Format> rows[2];
  };

  __device__ __forceinline__ Runs read(int stage, int block) const {
    return {{reader_.read(stage, block, 0), reader_.read(stage, block, 1)}};
  }

  __device__ __forceinline__ static Weights decode(const Runs& runs, int window) {
    int deepest = 0;
    uint2 eights[2][4];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const Run<Format>& run = runs.rows[row];
      if constexpr (kFolds) deepest = max(deepest, int(run.scale));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if constexpr (kFolds) {
          eights[row][i] = FoldTable(run.scale - window * kWindow).look_up(run.words[i]);
        } else {
          eights[row][i] = {run.words[2 * i], run.words[2 * i + 1]};
        }
      }
    }
    ptx::RegisterTile tile;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      tile.fragments[i] = {eights[0][i].x, eights[1][i].x, eights[0][i].y, eights[1][i].y};
    return {ptx::pinned(tile), deepest};
  }

  __device__ __forceinline__ void multiply(Sums& partial, const ptx::RegisterTile& weights,
                                           int stage, int block) const {
    ptx::wgmma_tile<Element::kE4M3, Element::kE4M3>(partial, weights, reader_.tokens(stage, block),
                                                    false);
  }

  // Ends a tile with the first K block of a stage, unless that needs the exact route.
  __device__ __forceinline__ bool add_last_block(Sums& total, const Weights& weights,
                                                 int stage) const {
    if (reader_.any_in_warpgroup(weights.deepest >= kWindow || watched_token(stage, 0) == kWide))
      return false;
    Sums partial;
    multiply(partial, decode(read(stage, 0), 0).tile, stage, 0);
    const Scales scales(reader_, stage, 0);
    ptx::wgmma_wait_group<0>();
    scales.promote(partial, total);
    reader_.release(stage);
    return true;
  }

  // The exact route. The first pass left out the weights' blocks below the first window, and the
  // wide tokens. Each deeper window gets a pass of its own, and wide tokens get one for each run.
  __device__ __forceinline__ void add_the_rest(Sums& total, uint32_t token_block, uint32_t step,
                                               int stage) const {
    constexpr int kAllRuns = -1;
#pragma unroll 1
    for (int block = 0; block < C::kOwnBlocks; ++block) {
      const int runs =
          reader_.any_in_warpgroup(watched_token(stage, block) == kWide) ? kRunsPerBlock : 0;
      const uint64_t record = uint64_t(token_block) * problem_.counts.k_blocks + step * C::kBlocks +
                              reader_.team() + block;
      const float* run_scales = problem_.workspace.run_scales + record * kRunsPerBlock * C::kWidth;
#pragma unroll 1
      for (int window = 0, run = kAllRuns;;) {
        if (++run == runs) ++window, run = kAllRuns;
        Weights weights = decode(read(stage, block), window);
        if (!reader_.any_in_warpgroup(weights.deepest >= window * kWindow)) break;
#pragma unroll
        for (uint4& fragment : weights.tile.fragments)
          fragment = run == kAllRuns || run == reader_.run() ? fragment : uint4{};
        Sums partial;
        multiply(partial, weights.tile, stage, block);
        ptx::wgmma_wait_group<0>();
        Scales scales(reader_, stage, block);
        const float* own = run_scales + run * C::kWidth + 4 * reader_.run();
#pragma unroll
        for (int i = 0; i < C::kWidth / 4; ++i) {
          float& scale = scales.tokens[i];
          if (run != kAllRuns) scale = to_bits(scale) == kWide ? own[i / 4 * 16 + i % 4] : 0;
          if constexpr (kFolds) scale *= power_of_two(-kWindow * window);
        }
        scales.promote(partial, total);
      }
    }
  }

  const Problem& problem_;
  StageReader<C> reader_;
};

}  // namespace

cudaError_t launch_fp8(const Arguments& arguments, cudaStream_t stream) {
  using Mxfp4 = WeightFormat<Element::kE2M1, ScaleType::kE8M0, kRun>;
  using Fp8 = WeightFormat<Element::kE4M3, ScaleType::kFloat32, kBlockK>;
  return arguments.problem.folds()
             ? launch_width<Fp8Multiplier, Mxfp4, true>(Fp8Widths{}, arguments, stream)
             : launch_width<Fp8Multiplier, Fp8, true>(Fp8Widths{}, arguments, stream);
}

}  // namespace jaxmma::sm90::stream
