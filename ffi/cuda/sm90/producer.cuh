// The Hopper GEMM's producer: one thread, which fills the ring of stages.
#pragma once

#include "cuda/sm90/gemm_config.cuh"

namespace jaxmma::sm90 {

// The corner of an MN-major operand's square. With `describe_rows`, a group's last step starts
// above its matrix. TMA then gives zeros, and after them only the group's own rows.
template <class Config>
__device__ __forceinline__ ptx::Corner square_at(const Tile& tile, int step, uint32_t column) {
  const int k = step * kSquare;
  if (!Config::Input::kMnMajorLhs) return {tile.rhs_matrix, k, int(column)};
  return {int(tile.first_k) + k, min(int(tile.terms) - k - kSquare, 0), int(column)};
}

template <class Config>
__device__ __forceinline__ void fill_mn_major(const GemmArguments<Config>& arguments,
                                              typename Config::Storage& shared, uint32_t rank,
                                              const Tile& tile, int step, int stage) {
  const PartMaps& maps = arguments.maps[0];
  ptx::Mbarrier& full = shared.full[stage];
  full.arrive_expect_tx(Config::kStageBytes);
  if constexpr (Config::Input::kMnMajorLhs) {
#pragma unroll
    for (int row = 0; row < kTileRows; row += kSquare) {
      ptx::tma_load(shared.lhs[stage] + row * 8, maps.lhs,
                    square_at<Config>(tile, step, tile.row + row), full);
    }
  } else {
    ptx::tma_load(shared.lhs[stage], maps.lhs, {tile.lhs_matrix, int(tile.row), step * kSquare},
                  full);
  }
#pragma unroll
  for (int column = 0; column < Config::kWidth; column += kSquare) {
    uint4* target = shared.rhs[stage] + column * 8;
    const ptx::Corner corner = square_at<Config>(tile, step, tile.column + column);
    if (arguments.cluster == 1) {
      ptx::tma_load(target, maps.rhs, corner, full);
    } else if (rank == column / (Config::kWidth / 2)) {
      ptx::tma_load_multicast(target, maps.rhs, corner, full);
    }
  }
}

template <class Config>
__device__ __forceinline__ void fill(const GemmArguments<Config>& arguments,
                                     typename Config::Storage& shared, uint32_t rank,
                                     const PartTile& tile, int step, int stage) {
  constexpr bool kColumnScales = Config::kPromotion == Promotion::kColumnScales;
  constexpr uint32_t kHalf = Config::kWidth / 2,
                     kScaleBytes = kColumnScales ? Config::kWidth * sizeof(float) : 0;
  const int k = step * Steps<Config>::kLength;
  // The second half of a gate's tile has the same rows of its partner.
  const bool gated = arguments.gated();
  auto map = [&](uint32_t half) -> const CUtensorMap& {
    return arguments.maps[gated ? half : tile.part].rhs;
  };
  auto corner = [&](uint32_t half) {
    return ptx::Corner{tile.rhs_matrix, int(tile.column + (gated ? 0 : half * kHalf)), k};
  };
  ptx::Mbarrier& full = shared.full[stage];
  uint4* rhs = shared.rhs[stage];
  full.arrive_expect_tx(Config::kStageBytes + kScaleBytes);
  ptx::tma_load(shared.lhs[stage], arguments.maps[tile.part].lhs,
                {tile.lhs_matrix, int(tile.row), k}, full);
  if (arguments.cluster == 2) {
    ptx::tma_load_multicast(rhs + rank * kHalf * 8, map(rank), corner(rank), full,
                            arguments.eviction);
  } else {
    ptx::tma_load(rhs, map(0), corner(0), full, arguments.eviction);
    ptx::tma_load(rhs + kHalf * 8, map(1), corner(1), full, arguments.eviction);
  }
  if constexpr (kColumnScales) {
    const float* scales =
        arguments.scales.step(arguments.layer.parts[0].rhs, tile.rhs_matrix, step);
    ptx::cp_async_bulk(shared.column_scales[stage], scales + tile.column, kScaleBytes, full);
  }
}

template <class Config>
__device__ __forceinline__ void produce(const GemmArguments<Config>& arguments,
                                        typename Config::Storage& shared) {
  const Worker<Config> worker(arguments);
  ptx::RingPosition ring;
  for (uint32_t index = worker.first; index < worker.end; index += worker.stride) {
    PartTile tile = worker.tile(arguments, index);
#pragma unroll 1
    for (int term = 0; term < arguments.terms(); ++term, ++tile.part) {
      const Steps<Config> steps(arguments.maps[tile.part], tile);
#pragma unroll 1
      for (int step = 0; step < steps.count; ++step, ring.advance(Config::kStages)) {
        shared.empty[ring.stage].wait(ring.parity ^ 1);
        if constexpr (Config::Input::kMnMajorRhs) {
          fill_mn_major<Config>(arguments, shared, worker.rank, tile, step, ring.stage);
        } else {
          fill<Config>(arguments, shared, worker.rank, tile, steps.first + step, ring.stage);
        }
      }
    }
  }
}

}  // namespace jaxmma::sm90
