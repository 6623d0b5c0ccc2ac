// Sums that wait in the workspace, between the CTAs that split a tile's K. Each warp hands over to
// its twin, and the finishing CTA adds in the order of K, so the result is the same on every run.
#pragma once

#include <cuda/atomic>

#include "cuda/common/floats.cuh"
#include "cuda/ptx/global.cuh"
#include "cuda/sm90/stream/problem.h"

namespace jaxmma::sm90::stream {

template <class C>
class SplitSums {
  static constexpr int kVectors = C::kOwnWidth / 8;
  static constexpr bool kFlagged = C::kWidth > kWidestUnflagged;

 public:
  using Sums = float[C::kOwnWidth / 2];

  __device__ __forceinline__ static void put(float4* tiles, uint32_t cta, const Sums& sums) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const float* four = sums + 4 * i;
      __stcg(place(tiles, cta) + i * C::kConsumers, {four[0], four[1], four[2], four[3]});
    }
  }

  // Adds those of the CTAs from `first` to `last`.
  __device__ __forceinline__ static void add(float4* tiles, uint32_t first, uint32_t last,
                                             Sums& sums) {
#pragma unroll 1
    for (uint32_t cta = first; cta <= last; cta += kAtOnce) {
#pragma unroll
      for (int i = 0; i < kAtOnce * kVectors; ++i) {
        float4 term = {};
        if (cta + i / kVectors <= last) term = __ldcg(place(tiles, cta) + i * C::kConsumers);
        add(term, sums + i % kVectors * 4);
      }
    }
  }

  __device__ __forceinline__ static void send(const Workspace& workspace, uint32_t cta,
                                              const Sums& sums) {
    if constexpr (kFlagged) {
      put(workspace.shared_sums, cta, sums);
      __syncwarp();
      if (threadIdx.x % 32 == 0) ready(workspace, cta).store(1, cuda::memory_order_release);
    } else {
      // Whatever the tensor cores make of a NaN, it must not look absent.
      auto present = [&](int i) { return from_bits(min(to_bits(sums[i]), kAbsent - 1)); };
#pragma unroll
      for (int i = 0; i < 4 * kVectors; i += 4) {
        ptx::st_relaxed(place(workspace.shared_sums, cta) + i / 4 * C::kConsumers,
                        {present(i), present(i + 1), present(i + 2), present(i + 3)});
      }
    }
  }

  __device__ __forceinline__ static void receive(const Workspace& workspace, uint32_t first,
                                                 uint32_t last, Sums& sums) {
    if constexpr (kFlagged) {
#pragma unroll 1
      for (uint32_t cta = first; cta <= last; cta += 32) {
        const auto flag = ready(workspace, min(cta + threadIdx.x % 32, last));
        while (!__all_sync(kWholeWarp, flag.load(cuda::memory_order_acquire))) {
        }
      }
      __syncwarp();
      add(workspace.shared_sums, first, last, sums);
    } else {
#pragma unroll 1
      for (uint32_t cta = first; cta <= last; cta += kAtOnce)
        await_and_add(place(workspace.shared_sums, cta), last + 1 - cta, sums);
    }
  }

 private:
  // Tiles of sums that are loaded together, where there are registers for that.
  static constexpr int kAtOnce = C::kWidth <= 64 ? 3 : 1;

  __device__ __forceinline__ static void add(float4 term, float* four) {
    four[0] += term.x, four[1] += term.y, four[2] += term.z, four[3] += term.w;
  }

  __device__ __forceinline__ static void await_and_add(const float4* source, uint32_t tiles,
                                                       Sums& sums) {
    float4 terms[kAtOnce * kVectors] = {};
    uint32_t largest;
    do {
      largest = 0;
#pragma unroll
      for (int i = 0; i < kAtOnce * kVectors; ++i) {
        if (i / kVectors < tiles) terms[i] = ptx::ld_relaxed(source + i * C::kConsumers);
      }
#pragma unroll
      for (const float4& term : terms) {
        largest = __vimax3_u32(largest, to_bits(term.x), to_bits(term.y));
        largest = __vimax3_u32(largest, to_bits(term.z), to_bits(term.w));
      }
    } while (__any_sync(kWholeWarp, largest == kAbsent));
#pragma unroll
    for (int i = 0; i < kAtOnce * kVectors; ++i) add(terms[i], sums + i % kVectors * 4);
  }

  __device__ static float4* place(float4* tiles, uint32_t cta) {
    return tiles + cta * kVectors * C::kConsumers + threadIdx.x;
  }

  __device__ static auto ready(const Workspace& workspace, uint32_t cta) {
    return cuda::atomic_ref<uint32_t, cuda::thread_scope_device>(
        workspace.ready[cta * kMostConsumerWarps + threadIdx.x / 32]);
  }
};

}  // namespace jaxmma::sm90::stream
