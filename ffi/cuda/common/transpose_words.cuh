// Transposes 4 x 4 words among four lanes.
#pragma once

#include "cuda/common/floats.cuh"

namespace jaxmma {

// The lanes lie `kStride` apart. The i-th gives its four words, and gets word i of each.
template <int kStride>
__device__ __forceinline__ uint4 transpose_words(uint4 words) {
  auto exchange = [](uint32_t& low, uint32_t& high, int distance) {
    const bool upper = threadIdx.x & distance;
    const uint32_t other = __shfl_xor_sync(kWholeWarp, upper ? low : high, distance);
    low = upper ? other : low, high = upper ? high : other;
  };
  exchange(words.x, words.y, kStride), exchange(words.z, words.w, kStride);
  exchange(words.x, words.z, 2 * kStride), exchange(words.y, words.w, 2 * kStride);
  return words;
}

}  // namespace jaxmma
