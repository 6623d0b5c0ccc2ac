// Stands in for CUTLASS's main loops in tests, so that everything around them runs on Hopper.
#include "cuda/common/launch.cuh"
#include "cuda/sm100/finish.cuh"
#include "cuda/sm100/launchers.h"

namespace jaxmma::sm100 {
namespace {

constexpr int kThreads = 32;
constexpr int kColumns = 2 * kGroup;
constexpr int kSquare = WarpSums::kWidth;

// Tiled scales are read with their padding, as it stands. Float32 ones have none.
__device__ float scale(Kind kind, const Prepared& operand, int block_rows, int rows, int batch,
                       int row, int index) {
  const int column = index / block_length(kind);
  if (kind == Kind::kBfloat16) return 1;
  if (has_float_scales(kind)) {
    const auto* scales = reinterpret_cast<const float*>(operand.scales);
    return row < rows ? scales[int64_t(row / block_rows) * operand.scale_pitch + column] : 0;
  }
  ScaleTiles tiles(kind, rows, 1);
  tiles.across = operand.scale_pitch;
  return decode_scale(scale_type(kind), operand.scales[tiles.offset(batch, row, column)]);
}

// Like a TMA load, it reads zeros past the last row and past K.
__device__ double value(const Gemm& gemm, const Prepared& operand, int block_rows, int rows,
                        int batch, int row, int index) {
  const uint8_t* data = operand.data + (int64_t(batch) * rows + row) * operand.row_bytes;
  auto element = [&] {
    if (gemm.kind == Kind::kBfloat16) return float(reinterpret_cast<const bfloat16*>(data)[index]);
    return decode(operand.element, unpack(data, index, element_bits(gemm.kind)));
  };
  return double(row < rows && index < gemm.k ? element() : 0) *
         scale(gemm.kind, operand, block_rows, rows, batch, row, index);
}

// In a turn, a warp takes as many outputs as the GEMM's epilogue finishes together.
struct Turns {
  uint32_t height, width, down, across;
  int64_t count;

  JAXMMA_INLINE explicit Turns(const Gemm& gemm) {
    const Matrices& out = gemm.destination.product.out;
    const bool squares = gemm.kind == Kind::kRowBlockFp8;
    height = squares ? kSquare : 1;
    width = squares ? kSquare : kColumns;
    down = ceil_div(out.rows, height);
    across = ceil_div(out.columns, width);
    count = int64_t(out.batch) * down * across;
  }
};

// One output. The lanes of a warp share K.
__device__ __forceinline__ float model_sum(const Gemm& gemm, Origin at) {
  const Matrices& out = gemm.destination.product.out;
  const int step =
      block_length(gemm.kind) * (has_tiled_scales(gemm.kind) ? ScaleTiles::kColumns : 1);
  const int k = ceil_div(gemm.k, step) * step;
  double sum = 0;
  for (int i = threadIdx.x; i < k; i += kThreads) {
    sum += value(gemm, gemm.lhs, 1, out.rows, at.batch, at.row, i) *
           value(gemm, gemm.rhs, rhs_block_rows(gemm.kind), out.columns, at.batch, at.column, i);
  }
  return warp_sum(sum);
}

__device__ __forceinline__ void finish_row(const Gemm& gemm, Origin origin) {
  RowSums<kColumns> sums{origin, {}};
  for (int j = 0; j < kColumns; ++j) {
    sums.values[j] = model_sum(gemm, {origin.batch, origin.row, origin.column + j});
  }
  if (threadIdx.x == 0) sums.finish(gemm.destination);
}

__device__ __forceinline__ void finish_rows(const Gemm& gemm, Origin origin) {
  WarpSums sums;
  for (int place = 0; place < kSquare * kSquare; ++place) {
    const int row = place / kSquare, column = place % kSquare;
    const float sum = model_sum(gemm, {origin.batch, origin.row + row, origin.column + column});
#pragma unroll
    for (int j = 0; j < WarpSums::kBands * WarpSums::kPerBand; ++j) {
      const int band = j / WarpSums::kPerBand, i = j % WarpSums::kPerBand;
      if (WarpSums::row(band, i) == row && WarpSums::column(i) == column)
        sums.values[band][i] = sum;
    }
  }
  finish_square(sums, gemm.destination, origin);
}

__device__ __forceinline__ void take_turn(const Gemm& gemm, uint32_t turn) {
  const Turns turns(gemm);
  const uint32_t line = turn / turns.across;
  const Origin origin{int(line / turns.down), line % turns.down * turns.height,
                      turn % turns.across * turns.width};
  turns.height == 1 ? finish_row(gemm, origin) : finish_rows(gemm, origin);
}

__global__ void __launch_bounds__(kThreads) model_kernel(const __grid_constant__ Gemm gemm) {
  grid_dependency_wait();
  take_turn(gemm, blockIdx.x);
}

// Like CUTLASS, it knows nothing but the list.
__global__ void __launch_bounds__(kThreads) grouped_model_kernel(const Gemm* gemms, int count) {
  const uint32_t warps = gridDim.x / count;
  grid_dependency_wait();
  const Gemm& gemm = gemms[blockIdx.x / warps];
  const int64_t turns = Turns(gemm).count;
  for (int64_t turn = blockIdx.x % warps; turn < turns; turn += warps) take_turn(gemm, turn);
}

}  // namespace

cudaError_t launch_model(const Gemm& gemm, cudaStream_t stream) {
  return launch<model_kernel>({Turns(gemm).count, kThreads}, stream, gemm);
}

cudaError_t launch_grouped_model(const GemmList& list, cudaStream_t stream) {
  const int64_t warps = ceil_div(Turns(list.whole).count, list.count);
  return launch<grouped_model_kernel>({warps * list.count, kThreads}, stream, list.gemms(),
                                      list.count);
}

}  // namespace jaxmma::sm100
