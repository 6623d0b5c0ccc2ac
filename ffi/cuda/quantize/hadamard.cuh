// The Hadamard transform of a chunk, in registers.
#pragma once

#include "cuda/common/chunk.cuh"

namespace jaxmma {

// Multiplies groups of one chunk, or of the chunks of two neighbouring lanes, by H * signs /
// divisor.
__device__ __forceinline__ void transform(Hadamard hadamard, float* values) {
  const bool wide = hadamard.size > kChunk, second = wide && threadIdx.x % 2 != 0;
  const float factor = __frcp_rn(hadamard.divisor);
  const uint32_t signs = hadamard.signs >> second * kChunk;
#pragma unroll
  for (int i = 0; i < kChunk; ++i)
    values[i] *= from_bits(to_bits(factor) | (signs << (31 - i) & 0x80000000));
#pragma unroll
  for (int distance = 1; distance < kChunk; distance *= 2) {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (i & distance) continue;
      const float sum = values[i] + values[i + distance];
      values[i + distance] = values[i] - values[i + distance];
      values[i] = sum;
    }
  }
  if (!wide) return;
#pragma unroll
  for (int i = 0; i < kChunk; ++i)
    values[i] = fmaf(values[i], second ? -1.0f : 1.0f, __shfl_xor_sync(kWholeWarp, values[i], 1));
}

__device__ __forceinline__ float rotation_factor(int size) {
  return size == kChunk ? 0.25f : 0.17677669529f;
}

// The rotation of stored weights and of their activations: H / sqrt(size), in groups of one chunk
// or of two.
__device__ __forceinline__ void rotate(int size, float* values) {
  transform({size, 1, 0}, values);
  const float factor = rotation_factor(size);
#pragma unroll
  for (int i = 0; i < kChunk; ++i) values[i] *= factor;
}

}  // namespace jaxmma
