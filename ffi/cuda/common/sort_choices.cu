// A counting sort of a mixture's choices. Each warp takes a run of them and has counters of its
// own, so it is stable and needs no atomics. A first kernel counts each CTA's, if there are
// several.
#include "cuda/common/group_rows.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/common/routing.h"

namespace jaxmma {
namespace {

constexpr int kWarps = 16, kThreads = 32 * kWarps;
constexpr int kBatch = 4;  // The ids that a thread loads at once.

// The choices of other experts share the last bucket.
class Buckets {
 public:
  static int bytes(const Sorting& sorting) {
    return (kWarps + 1) * (sorting.experts + 1) * sizeof(int32_t);
  }

  __device__ Buckets(const Sorting& sorting, uint32_t run)
      : sorting_(sorting),
        count_(sorting.experts + 1),
        run_(run),
        shared_(&shared_storage<int32_t>()) {}

  __device__ __forceinline__ void count() const {
    for (int i = threadIdx.x; i < kWarps * count_; i += kThreads) shared_[i] = 0;
    __syncthreads();
    grid_dependency_wait();
    advance([](uint32_t, int32_t) {});
    __syncthreads();
  }

  __device__ __forceinline__ void publish() const {
    for (int bucket = threadIdx.x; bucket < count_; bucket += kThreads)
      sorting_.tallies[blockIdx.x * count_ + bucket] = own_total(bucket);
  }

  // Turns each counter into the row of the first choice that it counted.
  __device__ __forceinline__ void find_first_rows() const {
    for (int bucket = threadIdx.x; bucket < count_; bucket += kThreads) {
      int32_t before = 0, total = gridDim.x == 1 ? own_total(bucket) : 0;
#pragma unroll 16
      for (uint32_t cta = 0; cta < (gridDim.x == 1 ? 0 : gridDim.x); ++cta) {
        const int32_t tally = sorting_.tallies[cta * count_ + bucket];
        total += tally, before += cta < blockIdx.x ? tally : 0;
      }
      for (int warp = 0; warp < kWarps; ++warp) {
        const int32_t own = counters(warp)[bucket];
        counters(warp)[bucket] = before, before += own;
      }
      starts()[bucket] = total;
      if (blockIdx.x == 0 && bucket < sorting_.experts) sorting_.sizes[bucket] = total;
    }
    __syncthreads();
    if (threadIdx.x < 32) sum_earlier_buckets();
    __syncthreads();
  }

  __device__ __forceinline__ void place() const {
    for (int bucket = threadIdx.x % 32; bucket < count_; bucket += 32)
      counters(threadIdx.x / 32)[bucket] += starts()[bucket];
    __syncwarp();
    advance([&](uint32_t choice, int32_t row) {
      sorting_.places[choice] = row, sorting_.choices[row] = choice;
    });
  }

 private:
  __device__ int32_t* counters(int warp) const { return shared_ + warp * count_; }
  __device__ int32_t* starts() const { return counters(kWarps); }

  __device__ __forceinline__ int32_t own_total(int bucket) const {
    int32_t total = 0;
    for (int warp = 0; warp < kWarps; ++warp) total += counters(warp)[bucket];
    return total;
  }

  __device__ __forceinline__ void sum_earlier_buckets() const {
    Allocator rows(sorting_.count);
    for (int first = 0; first < count_; first += 32) {
      const int bucket = first + threadIdx.x;
      uint32_t own = bucket < count_ ? starts()[bucket] : 0;
      const uint32_t start = rows.take(own);
      if (bucket < count_) starts()[bucket] = start;
    }
  }

  // Counts the warp's choices in order, and calls `visit(choice, its counter until then)`.
  template <class Visit>
  __device__ __forceinline__ void advance(Visit visit) const {
    const uint32_t lane = threadIdx.x % 32, first = (blockIdx.x * kWarps + threadIdx.x / 32) * run_;
    const uint32_t end = min(first + run_, uint32_t(sorting_.count));
    int32_t* own = counters(threadIdx.x / 32);
    for (uint32_t start = first; start < end; start += 32 * kBatch) {
      int buckets[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const uint32_t choice = start + 32 * i + lane;
        buckets[i] = choice < end ? int(min(sorting_.ids[choice], uint32_t(sorting_.experts))) : -1;
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int bucket = buckets[i];
        const uint32_t peers = __match_any_sync(kWholeWarp, bucket);
        const int rank = __popc(peers & ((1u << lane) - 1));
        const int32_t counted = bucket < 0 ? 0 : own[bucket];
        __syncwarp();
        if (bucket >= 0) {
          if (rank == 0) own[bucket] = counted + __popc(peers);
          visit(start + 32 * i + lane, counted + rank);
        }
        __syncwarp();
      }
    }
  }

  const Sorting& sorting_;
  const int count_;
  const uint32_t run_;
  int32_t* const shared_;  // [kWarps + 1, count_]
};

__global__ void __launch_bounds__(kThreads)
    count_choices_kernel(const __grid_constant__ Sorting sorting, uint32_t run) {
  const Buckets buckets(sorting, run);
  buckets.count();
  buckets.publish();
}

__global__ void __launch_bounds__(kThreads)
    sort_choices_kernel(const __grid_constant__ Sorting sorting, uint32_t run) {
  const Buckets buckets(sorting, run);
  buckets.count();
  buckets.find_first_rows();
  buckets.place();
}

}  // namespace

cudaError_t launch_sort_choices(const Sorting& sorting, cudaStream_t stream) {
  const int64_t ctas =
      std::min<int64_t>(ceil_div(sorting.count, kThreads * kBatch), Sorting::kMostCtas);
  const uint32_t run = 32 * ceil_div(sorting.count, ctas * kThreads);
  const Grid grid{ctas, kThreads, Buckets::bytes(sorting)};
  if (ctas > 1) JAXMMA_TRY(launch<count_choices_kernel>(grid, stream, sorting, run));
  return launch<sort_choices_kernel>(grid, stream, sorting, run);
}

}  // namespace jaxmma
