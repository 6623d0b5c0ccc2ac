// From the sizes of a ragged product's groups to their rows.
// jaxmma/_src/core/groups.py reads the sizes in the same way.
#pragma once

#include "cuda/common/floats.cuh"
#include "cuda/common/groups.h"
#include "cuda/ptx/copy.cuh"

namespace jaxmma {

__device__ inline uint32_t grid_thread() { return blockIdx.x * blockDim.x + threadIdx.x; }
__device__ inline uint32_t grid_threads() { return gridDim.x * blockDim.x; }

// Hands out consecutive ranges, 32 at a time, and none past a limit below 2^31.
class Allocator {
 public:
  __device__ explicit Allocator(uint32_t limit) : limit_(limit) {}

  // Returns the start of this lane's range, and cuts its `size` to fit.
  __device__ __forceinline__ uint32_t take(uint32_t& size) {
    const int lane = threadIdx.x % 32;
    uint32_t sum = size;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const uint32_t before = __shfl_up_sync(kWholeWarp, sum, distance);
      if (lane >= distance) sum = min(sum + before, limit_);
    }
    const uint32_t end = min(used_ + sum, limit_), previous = __shfl_up_sync(kWholeWarp, end, 1);
    const uint32_t first = lane == 0 ? used_ : previous;
    used_ = __shfl_sync(kWholeWarp, end, 31);
    size = end - first;
    return first;
  }

  __device__ uint32_t used() const { return used_; }

 private:
  const uint32_t limit_;
  uint32_t used_ = 0;
};

template <class Word>
__device__ __forceinline__ void clear_words(uint8_t* bytes, int64_t count) {
  for (int64_t i = grid_thread(); i < count / int(sizeof(Word)); i += grid_threads())
    reinterpret_cast<Word*>(bytes)[i] = {};
}

// The whole grid clears rows that are counted through the batch.
__device__ inline void clear_rows(const Matrices& out, int64_t first, int64_t count) {
  uint8_t* bytes = static_cast<uint8_t*>(out.data) + first * out.row_bytes();
  const int64_t size = count * out.row_bytes();
  is_aligned(bytes, size) ? clear_words<uint4>(bytes, size) : clear_words<uint16_t>(bytes, size);
}

// Stands in for the table where all rows would fit one M tile, so that each group with rows has
// just one. Every warp of the grid calls this, and they clear the rows that are in no group.
__device__ __forceinline__ MTile find_m_tile(const Groups& groups, const Matrices& out,
                                             uint32_t index) {
  const uint32_t lane = threadIdx.x % 32, count = groups.count;
  if (lane > 0 && 32 * lane < count) ptx::prefetch_l1(groups.sizes + 32 * lane);
  Allocator rows(groups.rows);
  MTile found{};
#pragma unroll 1
  for (uint32_t base = 0; base < count && rows.used() < uint32_t(groups.rows); base += 32) {
    uint32_t size = base + lane < count ? max(groups.sizes[base + lane], 0) : 0;
    if (!__any_sync(kWholeWarp, size)) continue;
    const uint32_t first = rows.take(size), busy = __ballot_sync(kWholeWarp, size);
    const uint32_t before = __popc(busy & ((1u << lane) - 1));
    if (const uint32_t own = __ballot_sync(kWholeWarp, size && before == index)) {
      const int owner = __ffs(own) - 1;
      const uint32_t row = __shfl_sync(kWholeWarp, first, owner);
      found = {int(base) + owner, row, row, __shfl_sync(kWholeWarp, size, owner)};
    }
    index -= __popc(busy);
  }
  if (rows.used() < uint32_t(groups.rows)) clear_rows(out, rows.used(), groups.rows - rows.used());
  return found;
}

}  // namespace jaxmma
