// The Hopper GEMM's producers, which fill the ring of stages.
#pragma once

#include "cuda/sm90/gemm_config.cuh"
#include "cuda/sm90/step_scales.cuh"

namespace jaxmma::sm90 {

// Calls `fill(tile, step, stage)` for each step of this block's tiles, once the stage is free.
template <class Config, class Fill>
__device__ __forceinline__ void produce(const GemmArguments& arguments,
                                        typename Config::Storage& shared, Fill fill) {
  const Worker<Config> worker(arguments);
  ptx::RingPosition ring;
  for (uint32_t index = worker.first; index < worker.end; index += worker.stride) {
    const Tile tile = worker.tile(arguments, index);
    const Steps<Config> steps(arguments, tile);
#pragma unroll 1
    for (int step = 0; step < steps.count; ++step, ring.advance(Config::kStages)) {
      shared.empty[ring.stage].await(ring.parity ^ 1);
      fill(tile, steps.first + step, ring.stage);
    }
  }
}

// For one thread.
template <class Config>
__device__ __forceinline__ void produce_operands(const GemmArguments& arguments,
                                                 typename Config::Storage& shared) {
  constexpr int kHalf = Config::kWidth / 2;
  const uint32_t own_half = Worker<Config>(arguments).rank * kHalf;
  produce<Config>(arguments, shared, [&](const Tile& tile, int step, int stage) {
    const int k = step * Steps<Config>::kLength;
    auto corner = [&](uint32_t row) { return ptx::Corner{tile.rhs_matrix, int(row), k}; };
    ptx::Barrier& full = shared.full[stage];
    uint4* rhs = shared.rhs[stage];
    full.arrive_expecting(Config::kStageBytes);
    ptx::load_tile(shared.lhs[stage], arguments.lhs, {tile.lhs_matrix, int(tile.row), k}, full);
    if (arguments.cluster == 2) {
      ptx::load_tile_for_pair(rhs + own_half * 8, arguments.rhs, corner(tile.column + own_half),
                              full);
    } else {
      ptx::load_tile(rhs, arguments.rhs, corner(tile.column), full);
      ptx::load_tile(rhs + kHalf * 8, arguments.rhs, corner(tile.column + kHalf), full);
    }
  });
}

// For one warp, which gathers a scale for each column.
template <class Config>
__device__ __forceinline__ void produce_column_scales(const GemmArguments& arguments,
                                                      typename Config::Storage& shared) {
  produce<Config>(arguments, shared, [&](const Tile& tile, int step, int stage) {
#pragma unroll 2
    for (int first = 0; first < Config::kWidth; first += 32) {
      const int column = first + threadIdx.x % 32;
      ptx::copy_async<4>(
          &shared.column_scales[stage][column],
          row_scales(arguments.product.rhs, tile.rhs_matrix, tile.column + column) + step);
    }
    shared.full[stage].arrive_after_copies();
  });
  ptx::commit_copies();
  ptx::await_copies<0>();
}

}  // namespace jaxmma::sm90
