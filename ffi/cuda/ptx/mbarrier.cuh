// Shared-memory barriers and the position in a ring of stages (sm_90).
#pragma once

#include <cuda/ptx>

#include "cuda/ptx/copy.cuh"

namespace jaxmma::ptx {

struct Mbarrier {
  uint64_t state;

  __device__ __forceinline__ void initialize(uint32_t arrivals) {
    cuda::ptx::mbarrier_init(&state, arrivals);
  }

  __device__ __forceinline__ bool test(uint32_t parity) {
    return cuda::ptx::mbarrier_test_wait_parity(&state, parity);
  }

  __device__ __forceinline__ void wait(uint32_t parity) {
    while (!cuda::ptx::mbarrier_try_wait_parity(&state, parity)) {
    }
  }

  // Arrives, and holds the phase open until TMA has delivered this many bytes.
  __device__ __forceinline__ void arrive_expect_tx(uint32_t bytes) {
    cuda::ptx::mbarrier_arrive_expect_tx(cuda::ptx::sem_release, cuda::ptx::scope_cta,
                                         cuda::ptx::space_shared, &state, bytes);
  }

  // Arrives at this barrier's twin in a block of the cluster. Unlike cuda::ptx's form, it does
  // not fence the whole cluster: the caller only gives back memory that it has finished reading.
  __device__ __forceinline__ void arrive_in_cta(uint32_t rank) {
    asm volatile(
        "{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;"
        "mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(shared_address(this)),
        "r"(rank)
        : "memory");
  }
};

struct RingPosition {
  int stage = 0;
  uint32_t parity = 0;

  __device__ __forceinline__ void advance(int stages) {
    if (++stage == stages) stage = 0, parity ^= 1;
  }
};

// Makes this thread's shared-memory writes visible to wgmma and to TMA.
__device__ __forceinline__ void fence_proxy_async() {
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
}

// True in one lane of a whole warp. Unlike a test of the lane, it leaves the warp's state uniform.
__device__ __forceinline__ bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// Named barriers, for some of a CTA's threads. Number 0 is that of __syncthreads.
__device__ __forceinline__ void bar_sync(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

__device__ __forceinline__ bool bar_red_or(int barrier, int threads, bool condition) {
  uint32_t any;
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; }"
      : "=r"(any)
      : "r"(barrier), "r"(threads), "r"(uint32_t(condition))
      : "memory");
  return any;
}

__device__ __forceinline__ void cluster_sync() {
  cuda::ptx::barrier_cluster_arrive();
  cuda::ptx::barrier_cluster_wait();
}

}  // namespace jaxmma::ptx
