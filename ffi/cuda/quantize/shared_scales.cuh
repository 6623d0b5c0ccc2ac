// Lets the MXFP8 blocks of a run, or of a whole tile, take the largest of their scales. The result
// is ordinary MXFP8, which Hopper multiplies as it does block FP8. A larger scale changes only the
// elements that it makes subnormal, each by 2^-10 of the scale at most.
//
// A run is a row's 128 of K. NaN and infinity share with nothing.
#pragma once

#include "cuda/quantize/block_scales.cuh"
#include "cuda/quantize/staged_tile.cuh"

namespace jaxmma {

// How far below the amax that sets their scale a block's own amax may lie, and a run's norm.
constexpr float kBlockReach = 0x1p8f, kRunReach = 0x1p5f;
constexpr float kLargestShared = 0x1p127f;  // In a tile.

constexpr int kLanesPerBlock = 32 / kChunk, kLanesPerRun = kStagedSize / kChunk;

// The amax behind a block's scale, given its own.
__device__ __forceinline__ float shared_in_run(float block) {
  const float run = max_over_lanes<kLanesPerBlock, kLanesPerRun>(block);
  const bool fits = (block == 0 || block * kBlockReach >= run) && isfinite(run);
  const uint32_t misfits = __ballot_sync(kWholeWarp, !fits);
  return misfits >> threadIdx.x % 32 / kLanesPerRun * kLanesPerRun & 0xFF ? block : run;
}

// The tile's amax, or a negative number if some block or run is out of its reach.
template <class Read>
__device__ __forceinline__ float shared_in_tile(Read read, float* per_warp) {
  float largest = 0, reach = kLargestShared;
#pragma unroll 1
  for (int i = 0; i < kChunksPerThread; ++i) {
    float values[kChunk], squares = 0;
    read(i, values);
#pragma unroll
    for (float value : values) squares = fmaf(value, value, squares);
#pragma unroll
    for (int distance = 1; distance < kLanesPerRun; distance *= 2)
      squares += __shfl_xor_sync(kWholeWarp, squares, distance);
    const float block = max_over_lanes<1, kLanesPerBlock>(largest_magnitude(values));
    const float run = max_over_lanes<kLanesPerBlock, kLanesPerRun>(block);
    // Where the squares overflow or underflow, the amax bounds the norm from below.
    const float norm = squares >= kSmallestNormal ? fmaxf(squares * rsqrtf(squares), run) : run;
    if (block != 0) reach = fminf(reach, fminf(block * kBlockReach, norm * kRunReach));
    largest = max_or_nan(largest, run);
  }
  largest = cta_maximum<kStagedThreads>(largest, per_warp);
  return __syncthreads_and(largest <= reach) ? largest : -1;
}

}  // namespace jaxmma
