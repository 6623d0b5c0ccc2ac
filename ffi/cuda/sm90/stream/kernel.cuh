// The streaming kernel: from one token to a few thousand, times quantized weights. A producer
// thread fills a ring of stages by TMA. Each consumer warp turns 16 rows of a stage into wgmma's
// register operand, and the tokens are the instruction's width.
#pragma once

#include "cuda/common/launch.cuh"
#include "cuda/sm90/stream/split_sums.cuh"
#include "cuda/sm90/stream/store.cuh"

namespace jaxmma::sm90::stream {

// Each team gets the sums of its own tokens, over both teams' K blocks.
template <class C>
__device__ __forceinline__ void add_teams(const float (&sums)[C::kWidth / 2],
                                          float (&own)[C::kOwnWidth / 2],
                                          typename C::Exchange& exchange) {
  constexpr int kCount = C::kOwnWidth / 2, kBarrier = 1, kAtOnce = kCount < 8 ? kCount : 8;
  const bool second = threadIdx.x >= C::kConsumers / 2;
#pragma unroll
  for (int first = 0; first < kCount; first += kAtOnce) {
    auto of_team = [&](bool team, int i) {
      return team ? sums[kCount + first + i] : sums[first + i];
    };
#pragma unroll
    for (int i = 0; i < kAtOnce; i += 4) {
      exchange[i / 4][threadIdx.x ^ C::kConsumers / 2] = {
          of_team(!second, i), of_team(!second, i + 1), of_team(!second, i + 2),
          of_team(!second, i + 3)};
    }
    ptx::bar_sync(kBarrier, C::kConsumers);
#pragma unroll
    for (int i = 0; i < kAtOnce; i += 4) {
      const float4 other = exchange[i / 4][threadIdx.x];
      const float terms[] = {other.x, other.y, other.z, other.w};
#pragma unroll
      for (int j = 0; j < 4; ++j) own[first + i + j] = of_team(second, i + j) + terms[j];
    }
    ptx::bar_sync(kBarrier, C::kConsumers);
  }
}

// The sums that this thread finishes, over a segment. Those of a long K leave the 16-bit tensor
// cores a stretch at a time, and wait in the workspace.
template <class C, class Multiplier>
__device__ __forceinline__ void accumulate(Multiplier& multiplier, typename C::Storage& shared,
                                           const Workspace& workspace, const WorkTile& work,
                                           Segment segment, typename SplitSums<C>::Sums& own) {
  constexpr uint32_t kStretch = kLongestUnpromotedK / (C::kOwnBlocks * kBlockK) / C::kTeams;
  const uint32_t cta = Schedule::own_number();
#pragma unroll 1
  for (uint32_t left = segment.steps;; left -= kStretch) {
    float sums[C::kWidth / 2] = {};
    multiplier.accumulate(sums, work.token_block, segment.first,
                          C::kFp8 ? left : min(left, kStretch));
    if constexpr (C::kTeams == 1) {
#pragma unroll
      for (int i = 0; i < C::kWidth / 2; ++i) own[i] = sums[i];
    } else {
      add_teams<C>(sums, own, shared.exchange);
    }
    if constexpr (C::kFp8) return;
    if (left < segment.steps) SplitSums<C>::add(workspace.own_sums, cta, cta, own);
    if (left <= kStretch) return;
    SplitSums<C>::put(workspace.own_sums, cta, own);
  }
}

template <class C, class Multiplier>
__device__ __forceinline__ void consume(const Arguments& arguments, typename C::Storage& shared,
                                        Walk walk) {
  using Split = SplitSums<C>;
  const Problem& problem = arguments.problem;
  const uint32_t cta = Schedule::own_number();
  Multiplier multiplier(problem, shared);
  for (auto& [schedule, segment, work] = walk; segment.steps > 0; walk.advance()) {
    // The widest tile has no register to spare, and is too long for these waits to matter.
    constexpr bool kKeepsPlace = C::kWidth < 256;
    cudaGridDependencySynchronize();
    if constexpr (kKeepsPlace) SumStore<C>::prefetch(problem, work);
    typename Split::Sums sums;
    accumulate<C>(multiplier, shared, problem.workspace, work, segment, sums);
    if (segment.first > 0) {
      Split::send(problem.workspace, cta, sums);
      continue;
    }
    SumStore<C> store(problem, kKeepsPlace ? work : schedule.locate(segment.tile));
    if (segment.steps < arguments.steps)
      Split::receive(problem.workspace, cta + 1, schedule.last_sharer(segment.tile), sums);
    store.finish(sums);
  }
}

template <class C, class Multiplier>
__global__ void __launch_bounds__(C::kThreads, 1)
    stream_gemm_kernel(const __grid_constant__ Arguments arguments) {
  auto& shared = shared_storage<typename C::Storage>();
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
  // The pre-pass may still be about to read the flag, which must outlast that.
  if (!arguments.problem.layer.condition.holds()) return cudaGridDependencySynchronize();
  // An idle warp makes the ring, while the others divide their way to the first tile.
  const bool makes_ring = warp == C::kThreads / 32 - 1;
  if (const uint32_t lane = threadIdx.x % 32; makes_ring) {
    if (lane < arguments.problem.layer.count) ptx::prefetch_tensormap(arguments.weights[lane]);
    if (lane < C::kStages) {
      shared.full[lane].initialize(1);
      shared.empty[lane].initialize(C::kConsumers / 32);
      ptx::fence_proxy_async();
    }
  }
  Walk walk{arguments};
  if (!makes_ring) walk.start(Schedule::own_number());
  __syncthreads();

  if (warp >= C::kConsumers / 32) {
    ptx::setmaxnreg_dec<C::kProducerRegisters>();
    if (threadIdx.x == C::kConsumers) Producer<C>(arguments, shared).run(walk);
  } else {
    ptx::setmaxnreg_inc<C::kConsumerRegisters>();
    consume<C, Multiplier>(arguments, shared, walk);
  }
}

template <template <class> class Multiplier, class Format, bool kFp8, int... kWidths>
cudaError_t launch_width(Widths<kWidths...>, const Arguments& arguments, cudaStream_t stream) {
  cudaError_t status = cudaErrorInvalidConfiguration;
  auto launch_if_chosen = [&](auto width) {
    using C = Config<Format, decltype(width)::value, kFp8>;
    const Grid grid{arguments.ctas, C::kThreads, sizeof(typename C::Storage)};
    if (arguments.problem.tiling.width == width)
      status = jaxmma::launch<stream_gemm_kernel<C, Multiplier<C>>>(grid, stream, arguments);
  };
  (launch_if_chosen(std::integral_constant<int, kWidths>{}), ...);
  return status;
}

}  // namespace jaxmma::sm90::stream
