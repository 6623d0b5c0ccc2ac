// Accesses to global memory that C++ has no words for.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace jaxmma::ptx {

// With a predicate, where the compiler might branch. The word is zero unless `wanted`.
__device__ __forceinline__ uint32_t ld_global_if(bool wanted, const uint32_t* source) {
  uint32_t word = 0;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.nc.u32 %0, [%1]; }"
               : "+r"(word)
               : "l"(source), "r"(uint32_t(wanted)));
  return word;
}

__device__ __forceinline__ void st_global_if(bool wanted, uint32_t* target, uint32_t word) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.u32 [%0], %1; }" ::"l"(target),
               "r"(word), "r"(uint32_t(wanted)));
}

// Four words that another CTA may be writing. Each is atomic by itself.
__device__ __forceinline__ float4 ld_relaxed(const float4* source) {
  float4 v;
  asm volatile("ld.relaxed.gpu.global.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
               : "l"(source));
  return v;
}

__device__ __forceinline__ void st_relaxed(float4* target, float4 v) {
  asm volatile("st.relaxed.gpu.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(target), "f"(v.x),
               "f"(v.y), "f"(v.z), "f"(v.w));
}

}  // namespace jaxmma::ptx
