// Turns the MXFP4 weights of the Hopper GEMM's stages into e4m3, where they lie.
//
// Each warp of a warpgroup has kFoldRows rows. TMA puts them, packed, in the upper half of the
// place where they are to be. The warp goes up from the first row, so it overwrites only what it
// has read.
#pragma once

#include "cuda/sm90/gemm_config.cuh"
#include "cuda/sm90/stream/fold_table.cuh"

namespace jaxmma::sm90 {

constexpr int kPackedUnits = kFoldRows * 4;  // The 16 bytes of a unit are an MX block.

__device__ __forceinline__ uint4* packed_rows(uint4* rhs, int warp) {
  return rhs + (2 * warp + 1) * kPackedUnits;
}

// Each producer warp fetches the rows of one folding warp. The last also fetches lhs.
template <class Config>
__device__ __forceinline__ void produce_packed(const GemmArguments<Config>& arguments,
                                               typename Config::Storage& shared, int warp) {
  constexpr int kBoxBytes = kStepBytes / 2;
  const int part = arguments.gated() ? warp / 2 : 0, steps = arguments.maps[0].steps;
  const Operand& rhs = arguments.layer.parts[0].rhs;
  const Worker<Config> worker(arguments);
  ptx::RingPosition ring;
  for (uint32_t index = worker.first; index < worker.end; index += worker.stride) {
    const Tile tile = worker.tile(arguments, index);
    // The shuffles let the compiler keep these in uniform registers.
    auto uniform = [](int value) { return __shfl_sync(kWholeWarp, value, 0); };
    const int group = uniform(tile.group), lhs_row = uniform(tile.row);
    const int row = uniform(tile.column) + (warp - 2 * part) * kFoldRows;
    // Rows past the edge are all zeros, whatever their depths.
    const uint32_t band = group * rhs.scale_rows + rhs.clamp(row) / kBlockK;
    const uint32_t* depths =
        arguments.scales.parts[part] + uint64_t(band * steps) * kTileDepthWords + warp % 2 * 32;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance(Config::kStages)) {
      PackedRows& rows = shared.packed[ring.stage][warp];
      shared.empty[ring.stage].wait(ring.parity ^ 1);
      if (ptx::elect_one()) {
        rows.landed.arrive_expect_tx(kFoldRows * kBoxBytes + sizeof(rows.depths));
        ptx::tma_load(packed_rows(shared.rhs[ring.stage], warp), arguments.maps[part].rhs,
                      {group, row, step * kBoxBytes}, rows.landed);
        ptx::cp_async_bulk(rows.depths, depths + step * kTileDepthWords, sizeof(rows.depths),
                           rows.landed);
        if (warp == kFoldWarps - 1) {
          shared.full[ring.stage].arrive_expect_tx(kTileRows * kStepBytes);
          ptx::tma_load(shared.lhs[ring.stage], arguments.maps[0].lhs,
                        {0, lhs_row, step * kStepBytes}, shared.full[ring.stage]);
        }
      }
    }
  }
}

__device__ __forceinline__ void fold_rows(uint4* rhs, int warp, uint32_t depths) {
  constexpr int kTurns = kPackedUnits / 32, kAhead = 2;
  const int lane = threadIdx.x % 32;
  const uint4* source = packed_rows(rhs, warp) + lane;
  uint4* const targets[] = {rhs + ptx::swizzled(warp * kFoldRows + lane / 4, lane % 4 * 2),
                            rhs + ptx::swizzled(warp * kFoldRows + lane / 4, lane % 4 * 2 + 1)};
  uint4 blocks[kTurns];
#pragma unroll
  for (int turn = 0; turn < kAhead; ++turn) blocks[turn] = source[32 * turn];
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const uint4 block = blocks[turn];
    if (turn + kAhead < kTurns) blocks[turn + kAhead] = source[32 * (turn + kAhead)];
    if (turn >= kTurns / 2) __syncwarp();
    const auto table = stream::FoldTable::within_window(depths >> 4 * turn & 15);
    targets[0][64 * turn] = table.look_up(block.x, block.y);
    targets[1][64 * turn] = table.look_up(block.z, block.w);
  }
}

template <class Config>
__device__ __forceinline__ void fold_stages(const GemmArguments<Config>& arguments,
                                            typename Config::Storage& shared, int warp) {
  static_assert(Config::kWidth == kFoldWarps * kFoldRows);
  ptx::setmaxnreg_dec<Config::kFoldRegisters>();
  const Worker<Config> worker(arguments);
  ptx::RingPosition ring;
  for (uint32_t index = worker.first; index < worker.end; index += worker.stride) {
#pragma unroll 1
    for (int step = 0; step < arguments.maps[0].steps; ++step, ring.advance(Config::kStages)) {
      PackedRows& rows = shared.packed[ring.stage][warp];
      rows.landed.wait(ring.parity);
      fold_rows(shared.rhs[ring.stage], warp, rows.depths[threadIdx.x % 32]);
      ptx::fence_proxy_async();
      __syncwarp();
      if (threadIdx.x % 32 == 0) cuda::ptx::mbarrier_arrive(&shared.full[ring.stage].state);
    }
  }
}

}  // namespace jaxmma::sm90
