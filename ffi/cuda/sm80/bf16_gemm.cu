// A CTA of eight warps, two down and four across, computes one tile. While the tensor cores
// multiply 16 of K, the next 16 move to registers, and later steps to shared memory.
#include "cuda/common/launch.cuh"
#include "cuda/common/tile_order.h"
#include "cuda/epilogue/direct_store.cuh"
#include "cuda/epilogue/post_scales.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/sm80/bf16_gemm.h"

namespace jaxmma::sm80 {
namespace {

constexpr int kThreads = 256;
constexpr int kRows = kBf16TileRows;
constexpr int kUnit = 8;  // The elements in 16 bytes.

// Promotion takes a second set of sums, so its tile is half as wide.
template <bool kPromoting>
struct Tiling {
  static constexpr bool kPromotes = kPromoting;
  static constexpr int kColumns = kPromotes ? 128 : 256;
  static constexpr int kStep = kPromotes ? 64 : 32;
  static constexpr int kStages = kPromotes ? 3 : 4;
  static constexpr int kUnits = kStep / kUnit, kSlices = kStep / 16;

  using Sums = Accumulators<kRows / 2 / 16, kColumns / 4>;

  // The rows of lhs come first, then those of rhs.
  struct Storage {
    uint4 stages[kStages][(kRows + kColumns) * kUnits];
    float scales[kStages][kPromotes ? kRows + kColumns : 1];
  };
  static_assert(sizeof(Storage) <= 99 * 1024, "sm_86, sm_89 and sm_120 allow no more");

  // Swizzled, so that the same unit of eight successive rows covers all banks.
  __device__ static int place(int row, int unit) {
    return row * kUnits + (unit ^ (row % 8 * kUnits / 8));
  }

  __device__ static int warp_row() { return threadIdx.x / 128 * (kRows / 2); }
  __device__ static int warp_column() { return threadIdx.x / 32 % 4 * Sums::kWidth; }
};

// The ring of stages that asynchronous copies fill. They hold zeros past K.
template <class T>
class Pipeline {
  static constexpr int kRowsPerPass = kThreads / T::kUnits;
  static constexpr int kPasses = (kRows + T::kColumns) / kRowsPerPass;

 public:
  // Returns when the first step is ready.
  __device__ __forceinline__ Pipeline(const Bf16Product& problem, const Tile& tile)
      : shared_(shared_storage<typename T::Storage>()), length_(tile.end_k - tile.first_k) {
    const Operand &lhs = problem.product.lhs, &rhs = problem.product.rhs;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = pass * kRowsPerPass + threadIdx.x / T::kUnits;
      const uint8_t* start = pass * kRowsPerPass < kRows
                                 ? lhs.row(tile.lhs_matrix, lhs.clamp(tile.row + row))
                                 : rhs.row(tile.rhs_matrix - problem.first_matrix,
                                           rhs.clamp(tile.column + row - kRows));
      sources_[pass] = reinterpret_cast<const uint4*>(start) + tile.first_k / kUnit + unit();
    }
    if constexpr (T::kPromotes) {
      scales_ = threadIdx.x < kRows
                    ? row_scales(lhs, tile.lhs_matrix, tile.row + threadIdx.x, tile)
                    : row_scales(rhs, tile.rhs_matrix, tile.column + threadIdx.x - kRows, tile);
      for (float* scales : shared_.scales) {
        if (!scales_) scales[threadIdx.x] = 1;
      }
    }
#pragma unroll 1
    for (int stage = 0; stage < T::kStages; ++stage) request(stage);
    ptx::cp_async_wait_group<T::kStages - 1>();
    __syncthreads();
  }

  __device__ ~Pipeline() { ptx::cp_async_wait_group<0>(); }

  __device__ const uint4* elements() const { return shared_.stages[stage_]; }

  // Only the last step of each kPromotedK has them.
  __device__ const float* scales() const { return shared_.scales[stage_]; }

  // Gives up the current stage, and waits for the next. Warps call it from different places.
  __device__ __forceinline__ void advance() {
    const int spent = stage_;
    stage_ = stage_ + 1 == T::kStages ? 0 : stage_ + 1;
    ptx::cp_async_wait_group<T::kStages - 2>();
    asm volatile("barrier.sync 0;" ::: "memory");
    request(spent);
  }

 private:
  __device__ static int unit() { return threadIdx.x % T::kUnits; }

  __device__ static const float* row_scales(const Operand& operand, int matrix, uint32_t row,
                                            const Tile& tile) {
    if (!operand.scales) return nullptr;
    return static_cast<const float*>(operand.scales) +
           operand.first_scale(matrix, operand.clamp(row)) + tile.first_k / kPromotedK;
  }

  __device__ __forceinline__ void request(int stage) {
    uint4* target = shared_.stages[stage] + T::place(threadIdx.x / T::kUnits, unit());
    const int bytes = 2 * min(max(int(length_ - requested_) - unit() * kUnit, 0), kUnit);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      ptx::cp_async_prefetching<16>(target + pass * kThreads, sources_[pass], bytes);
      sources_[pass] += T::kUnits;
    }
    if constexpr (T::kPromotes) {
      const uint32_t block = requested_ / kPromotedK;
      if (scales_ && (requested_ + T::kStep) % kPromotedK == 0 && block * kPromotedK < length_) {
        ptx::cp_async<4>(&shared_.scales[stage][threadIdx.x], scales_ + block);
      }
    }
    requested_ += T::kStep;
    ptx::cp_async_commit_group();
  }

  typename T::Storage& shared_;
  const uint32_t length_;
  const uint4* sources_[kPasses];
  const float* scales_;  // This thread copies those of one row or column.
  uint32_t requested_ = 0;
  int stage_ = 0;
};

template <class T>
class WarpMultiplier {
  using Sums = typename T::Sums;

  // A warp's operands for 16 of K. Each of `rhs` holds 16 columns.
  struct Fragments {
    uint4 lhs[Sums::kBands];
    uint4 rhs[Sums::kWidth / 16];
  };

  struct Scales {
    float rows[2 * Sums::kBands];
    float2 columns[Sums::kWidth / 8];
  };

 public:
  __device__ __forceinline__ explicit WarpMultiplier(Pipeline<T>& pipeline) : pipeline_(pipeline) {
    load(0);
  }

  __device__ __forceinline__ void add_step(Sums& sums) {
    add_leading_slices(sums);
    pipeline_.advance();
    const Fragments last = next_;
    load(0);
    multiply(last, sums);
  }

  // Adds kPromotedK of K to `total`, times its scales.
  __device__ __forceinline__ void add_promoted_steps(Sums& total) {
    static_assert(kPromotedK == 2 * T::kStep);
    Sums partial{};
    add_step(partial);
    add_leading_slices(partial);
    const Scales scales = load_scales();
    pipeline_.advance();
    multiply(next_, partial);
    load(0);
#pragma unroll
    for (int band = 0; band < Sums::kBands; ++band) {
#pragma unroll
      for (int i = 0; i < Sums::kPerBand; ++i) {
        const float2 pair = scales.columns[i / 4];
        const float scale = scales.rows[2 * band + i / 2 % 2] * (i % 2 ? pair.y : pair.x);
        total.values[band][i] += scale * partial.values[band][i];
      }
    }
  }

 private:
  __device__ __forceinline__ void load(int slice) {
    const int lane = threadIdx.x % 32;
    const uint4* lhs =
        pipeline_.elements() + T::place(T::warp_row() + lane % 16, 2 * slice + lane / 16);
    const uint4* rhs =
        pipeline_.elements() +
        T::place(kRows + T::warp_column() + lane / 16 * 8 + lane % 8, 2 * slice + lane / 8 % 2);
#pragma unroll
    for (int i = 0; i < Sums::kWidth / 16; ++i) {
      next_.rhs[i] = ptx::ldmatrix(rhs + i * 16 * T::kUnits);
    }
#pragma unroll
    for (int i = 0; i < Sums::kBands; ++i) next_.lhs[i] = ptx::ldmatrix(lhs + i * 16 * T::kUnits);
  }

  __device__ __forceinline__ Scales load_scales() const {
    const float* rows = pipeline_.scales() + T::warp_row();
    const float* columns = pipeline_.scales() + kRows + T::warp_column();
    Scales scales;
#pragma unroll
    for (int i = 0; i < 2 * Sums::kBands; ++i) scales.rows[i] = rows[Sums::row(i / 2, 2 * i)];
#pragma unroll
    for (int i = 0; i < Sums::kWidth / 8; ++i) {
      scales.columns[i] = *reinterpret_cast<const float2*>(columns + Sums::column(4 * i));
    }
    return scales;
  }

  // Leaves the last slice in registers, so that the stage can be filled again meanwhile.
  __device__ __forceinline__ void add_leading_slices(Sums& sums) {
#pragma unroll
    for (int slice = 1; slice < T::kSlices; ++slice) {
      const Fragments now = next_;
      load(slice);
      multiply(now, sums);
    }
  }

  __device__ __forceinline__ static void multiply(const Fragments& now, Sums& sums) {
#pragma unroll
    for (int band = 0; band < Sums::kBands; ++band) {
#pragma unroll
      for (int i = 0; i < Sums::kWidth / 16; ++i) {
        const uint4 both = now.rhs[i];
        ptx::mma_bf16(&sums.values[band][8 * i], now.lhs[band], {both.x, both.y});
        ptx::mma_bf16(&sums.values[band][8 * i + 4], now.lhs[band], {both.z, both.w});
      }
    }
  }

  Pipeline<T>& pipeline_;
  Fragments next_;
};

// A warp whose rows all lie past the group's end only helps to copy. That leaves the tensor cores
// to the warp above it.
template <class T>
__device__ __forceinline__ void multiply_tile(const Bf16Product& problem, const Tile& tile,
                                              typename T::Sums& total) {
  constexpr int kTurn = T::kPromotes ? kPromotedK : T::kStep;
  int turns = (tile.end_k - tile.first_k + kTurn - 1) / kTurn;
  Pipeline<T> pipeline(problem, tile);
  if (tile.row + T::warp_row() >= tile.end_row) {
#pragma unroll 1
    for (int steps = turns * (kTurn / T::kStep); steps > 0; --steps) pipeline.advance();
    return;
  }
  WarpMultiplier<T> warp(pipeline);
#pragma unroll 1
  for (; turns > 0; --turns) {
    if constexpr (T::kPromotes) {
      warp.add_promoted_steps(total);
    } else {
      warp.add_step(total);
    }
  }
}

// With groups, `down` counts all the M tiles that any sizes could need.
struct TileCounts {
  uint32_t down;
  uint32_t across;
};

template <class T>
__device__ __forceinline__ Tile own_tile(const Bf16Product& problem, TileCounts counts) {
  const auto [matrix, down, across] = tile_place(counts.down, counts.across, blockIdx.x);
  const Groups& groups = problem.groups;
  const uint32_t column = across * T::kColumns;
  return groups
             ? Tile::in_m_tile(problem.product, groups.k_grouped, groups.m_tiles[down], 0, column)
             : Tile::dense(problem.product,
                           {problem.first_matrix + int(matrix), down * kRows, column});
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    bf16_gemm_kernel(const __grid_constant__ Bf16Product problem, TileCounts counts) {
  grid_dependency_wait();
  Tile tile = own_tile<T>(problem, counts);
  const bool spare = tile.row >= tile.end_row || tile.terms == 0;
  if (spare || tile.rhs_matrix < problem.first_matrix || tile.rhs_matrix >= problem.end_matrix) {
    return;
  }
  typename T::Sums total{};
  multiply_tile<T>(problem, tile, total);
  tile.row += T::warp_row();
  tile.column += T::warp_column();
  PostScales<typename T::Sums> post_scales;
  post_scales.load(problem.product, tile);
  post_scales.apply(problem.product, total);
  store_directly(total, problem.product.out, tile, tile.end_row);
}

template <class T>
cudaError_t launch_tiles(const Bf16Product& problem, cudaStream_t stream) {
  const Matrices& out = problem.product.out;
  const Groups& groups = problem.groups;
  const TileCounts counts{uint32_t(groups ? groups.capacity : ceil_div(out.rows, kRows)),
                          uint32_t(ceil_div(out.columns, T::kColumns))};
  const int64_t matrices = groups ? 1 : problem.end_matrix - problem.first_matrix;
  const Grid grid{matrices * counts.down * counts.across, kThreads, sizeof(typename T::Storage)};
  return launch<bf16_gemm_kernel<T>>(grid, stream, problem, counts);
}

}  // namespace

cudaError_t launch_bf16_gemm(const Bf16Product& problem, cudaStream_t stream) {
  return problem.promotes ? launch_tiles<Tiling<true>>(problem, stream)
                          : launch_tiles<Tiling<false>>(problem, stream);
}

}  // namespace jaxmma::sm80
