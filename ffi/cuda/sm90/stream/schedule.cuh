// Which CTA of the streaming product takes which steps of which tile.
//
// CTAs are persistent, and take whole tiles for as many waves as are complete. The steps of the
// tiles that are left are laid end to end, and cut evenly among the CTAs (stream-K):
//
//   tiles   |       0       |       1       |       2       |
//   CTAs    |    0    |    1    |    2    |    3    |   4   |
//
// The CTA that has a tile's first step finishes it, and adds the others' sums in the order of K.
#pragma once

#include "cuda/common/tile_order.h"
#include "cuda/ptx/tma.cuh"
#include "cuda/sm90/stream/problem.h"
#include "cuda/weight_only/work_tile.cuh"

namespace jaxmma::sm90::stream {

struct Arguments {
  CUtensorMap weights[kMostParts];  // In tiles or, with a gate, in half tiles.
  Problem problem;
  uint32_t ctas;
  uint32_t steps;          // In a tile. A step fills a stage.
  uint32_t box_bytes;      // Of each row of the weights, in a step.
  ptx::Eviction eviction;  // Of the weights.
};

// Consecutive steps of one tile.
struct Segment {
  uint32_t tile;
  uint32_t first;
  uint32_t steps;  // Zero after a CTA's last segment.
};

class Schedule {
 public:
  __device__ explicit Schedule(const Arguments& arguments) : arguments_(arguments) {}

  __device__ __forceinline__ void start(uint32_t cta) {
    next_whole_ = cta;
    const Problem& problem = arguments_.problem;
    const uint32_t token_blocks = problem.groups
                                      ? problem.groups.totals->m_tiles
                                      : problem.product.batch * problem.counts.token_blocks;
    const uint32_t tiles = token_blocks * problem.counts.row_blocks, splits = problem.tiling.splits;
    const uint32_t left = splits == 1 ? 0 : tiles % arguments_.ctas;
    whole_ = tiles - left;
    shared_steps_ = left * arguments_.steps;
    sharers_ = min(arguments_.ctas, left * min(splits, arguments_.steps));
    position_ = cta < sharers_ ? start_of(cta) : 0;
    end_ = cta < sharers_ ? start_of(cta + 1) : 0;
  }

  // A CTA waits only for those with higher numbers. They start first, so that none can wait for
  // one that has no SM to run on.
  __device__ static uint32_t own_number() { return gridDim.x - 1 - blockIdx.x; }

  __device__ __forceinline__ Segment next() {
    const uint32_t steps = arguments_.steps;
    if (next_whole_ < whole_) {
      next_whole_ += arguments_.ctas;
      return {next_whole_ - arguments_.ctas, 0, steps};
    }
    if (position_ == end_) return {};
    const uint32_t tile = position_ / steps, first = position_ - tile * steps;
    const uint32_t count = min(end_ - position_, steps - first);
    position_ += count;
    return {whole_ + tile, first, count};
  }

  // The number of the CTA that has the last step of a tile that is split.
  __device__ __forceinline__ uint32_t last_sharer(uint32_t tile) const {
    return ((tile - whole_ + 1) * arguments_.steps * sharers_ - 1) / shared_steps_;
  }

  // Tiles are numbered down a band of token blocks and then across the rows, so that those of one
  // wave share both operands in L2.
  __device__ __forceinline__ WorkTile locate(uint32_t tile) const {
    const Problem& problem = arguments_.problem;
    const uint32_t across = problem.counts.row_blocks, down = problem.counts.token_blocks;
    auto m_tile = [&](uint32_t index) { return problem.groups.m_tiles[index]; };
    if (problem.groups) return WorkTile::grouped(problem.product, across, m_tile, tile);
    const int batch = problem.product.batch == 1 ? 0 : tile / (across * down);
    uint32_t row_block = tile - batch * across * down, block = 0;
    if (down > 1) {
      const TilePlace place = place_in_bands(down, across, kBand, row_block);
      row_block = place.across, block = place.down;
    }
    return {batch,
            batch,
            batch,
            row_block,
            batch * down + block,
            block * problem.tiling.width,
            problem.product.activations.rows};
  }

 private:
  static constexpr uint32_t kBand = 8;

  __device__ uint32_t start_of(uint32_t cta) const { return cta * shared_steps_ / sharers_; }

  const Arguments& arguments_;
  uint32_t next_whole_{}, whole_{};      // In tiles.
  uint32_t shared_steps_{}, sharers_{};  // Of the tiles that are left, and the CTAs that take them.
  uint32_t position_{}, end_{};          // Among those steps.
};

// Goes through a CTA's segments.
struct Walk {
  Schedule schedule;
  Segment segment{};
  WorkTile work{};

  __device__ explicit Walk(const Arguments& arguments) : schedule(arguments) {}

  __device__ __forceinline__ void start(uint32_t cta) {
    schedule.start(cta);
    advance();
  }

  __device__ __forceinline__ void advance() {
    segment = schedule.next();
    if (segment.steps > 0) work = schedule.locate(segment.tile);
  }
};

// The pre-pass, and the main kernel on each kind of tensor core.
cudaError_t launch_arrange(const Arguments& arguments, cudaStream_t stream);
cudaError_t launch_fp8(const Arguments& arguments, cudaStream_t stream);
cudaError_t launch_bf16(const Arguments& arguments, cudaStream_t stream);

}  // namespace jaxmma::sm90::stream
