// Fills the table of a ragged product, and zeroes the outputs that no M tile covers.
#include <algorithm>

#include "cuda/common/group_rows.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/ptx/copy.cuh"

namespace jaxmma {
namespace {

constexpr int kThreads = 256;
constexpr int kBytesPerBlock = 64 * 1024;

// Every warp adds up all the sizes, so that none waits for another, and writes a share of the rest.
// The few-token kernel is quicker on half an M tile. Such groups come last, to fill its final wave.
__global__ void __launch_bounds__(kThreads)
    tile_table_kernel(const Groups groups, const Matrices out, bool padded) {
  constexpr uint32_t kNoLimit = std::numeric_limits<int>::max();
  const uint32_t warp = grid_thread() / 32, warps = grid_threads() / 32, height = groups.height;
  Allocator rows(groups.rows), places(kNoLimit), m_tiles(groups.capacity), last(groups.capacity);
  grid_dependency_wait();
  // The loop below would wait for each line of the sizes in turn.
  if (32 * threadIdx.x < uint32_t(groups.count)) ptx::prefetch_l1(groups.sizes + 32 * threadIdx.x);
  for (uint32_t base = 0; base < uint32_t(groups.count); base += 32) {
    const uint32_t group = base + threadIdx.x % 32;
    const bool exists = group < uint32_t(groups.count);
    uint32_t size = exists ? max(groups.sizes[group], 0) : 0;
    const uint32_t first_row = rows.take(size);
    MTile span{int(group), first_row, first_row, size};
    uint32_t count = (size + height - 1) / height;
    if (groups.k_grouped) {
      uint32_t length = padded ? aligned_length(size) : size;
      span = {int(group), 0, places.take(length), size};
      count = size == 0 ? 0 : (out.rows + height - 1) / height;
      for (uint32_t empty = __ballot_sync(kWholeWarp, exists && size == 0); empty != 0;
           empty &= empty - 1)
        clear_rows(out, int64_t(base + __ffs(empty) - 1) * out.rows, out.rows);
    }
    const bool light = !groups.k_grouped && height == sm80::kFewTokens && size <= height / 2;
    uint32_t in_front = light ? 0 : count, at_back = count - in_front;
    const uint32_t front = m_tiles.take(in_front), back = groups.capacity - 1 - last.take(at_back);
    MTile* own = groups.m_tiles + (light ? back : front);
    if (warp == 0 && exists) groups.spans[group] = span;
    for (uint32_t i = warp; i < count; i += warps)
      own[i] = {span.group, span.row + i * height, span.first, size};
  }

  if (grid_thread() == 0) *groups.totals = {m_tiles.used(), rows.used()};
  for (int64_t i = int64_t(m_tiles.used()) + grid_thread(); i < groups.capacity - last.used();
       i += grid_threads())
    groups.m_tiles[i] = {};
  if (!groups.k_grouped) clear_rows(out, rows.used(), groups.rows - rows.used());
}

cudaError_t launch_table(const Groups& groups, const Matrices& out, bool padded,
                         cudaStream_t stream) {
  int sms;
  JAXMMA_TRY(count_sms(&sms));
  const int64_t blocks = ceil_div(out.row_bytes() * out.rows * out.batch, kBytesPerBlock);
  return launch<tile_table_kernel>({std::clamp<int64_t>(blocks, 1, sms), kThreads}, stream, groups,
                                   out, padded);
}

}  // namespace

cudaError_t launch_tile_table(const Groups& groups, const Matrices& out, cudaStream_t stream) {
  return launch_table(groups, out, true, stream);
}

cudaError_t launch_unpadded_table(const Groups& groups, const Matrices& out, cudaStream_t stream) {
  return launch_table(groups, out, false, stream);
}

}  // namespace jaxmma
