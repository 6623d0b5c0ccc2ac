// The narrow-float instructions of sm_120 in software, so that kernels can be tested on Hopper.
// An operand that the PTX ISA forbids gives NaN. Out of line, to keep compilation short.
#pragma once

#include "cuda/floats.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/narrow_layouts.h"

namespace jaxmma::ptx::model {

// Every lane must ask for the same index.
__device__ __forceinline__ uint32_t fetch(uint4 registers, Holder holder) {
  const uint32_t even = holder.index & 2 ? registers.z : registers.x;
  const uint32_t odd = holder.index & 2 ? registers.w : registers.y;
  return __shfl_sync(kWholeWarp, holder.index & 1 ? odd : even, holder.lane);
}

__device__ __forceinline__ double element_value(Instruction mma, Element element, uint32_t word,
                                                int index) {
  const int bits = mma.container_bits(), shift = mma.code_shift(element);
  const uint32_t container = word >> index * bits & ((1u << bits) - 1);
  const uint32_t code = container >> shift & ((1u << traits(element).bits) - 1);
  return code << shift == container ? decode(element, code) : from_bits(kNanBits);
}

__device__ __forceinline__ double scale_value(Instruction mma, uint32_t scales, int lane,
                                              int byte) {
  if (!mma.block_scaled()) return 1;
  const uint32_t code = __shfl_sync(kWholeWarp, scales, lane) >> 8 * byte & 0xFF;
  const bool is_signed = mma.scale == ScaleType::kE4M3 && code >= 0x80;
  return is_signed ? from_bits(kNanBits) : decode_scale(mma.scale, code);
}

// The ISA leaves the rounding open. This rounds once, towards zero, as tensor cores do.
inline __device__ __noinline__ float4 multiply(Instruction mma, float4 addends, uint4 lhs,
                                               uint2 rhs, uint32_t lhs_scales, uint32_t rhs_scales,
                                               int byte_selector) {
  const int lane = threadIdx.x % 32;
  double sums[2][2] = {{addends.x, addends.y}, {addends.z, addends.w}};
#pragma unroll 1
  for (int word = 0; word < kMmaRowWords; ++word) {
    const int byte = mma.scale_byte(byte_selector, word);
    uint32_t a[2], b[2];
    double a_scale[2], b_scale[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = sum_row(lane, 2 * i), column = sum_column(lane, i);
      a[i] = fetch(lhs, lhs_holder(row, word));
      b[i] = fetch({rhs.x, rhs.y}, rhs_holder(column, word));
      a_scale[i] = scale_value(mma, lhs_scales, lhs_scale_lane(row), byte);
      b_scale[i] = scale_value(mma, rhs_scales, rhs_scale_lane(column), byte);
    }
#pragma unroll 1
    for (int index = 0; index < mma.k() / kMmaRowWords; ++index) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums[i / 2][i % 2] += (element_value(mma, mma.lhs, a[i / 2], index) * a_scale[i / 2]) *
                              (element_value(mma, mma.rhs, b[i % 2], index) * b_scale[i % 2]);
      }
    }
  }
  auto round = [](double sum) {
    const float nearest = float(sum);
    return isinf(nearest) ? nearest : __double2float_rz(sum);
  };
  return {round(sums[0][0]), round(sums[0][1]), round(sums[1][0]), round(sums[1][1])};
}

// A quad of lanes holds the 16 bytes of a row, and each lane takes four codes from them.
inline __device__ __noinline__ uint4 load_unpacked_matrices(const void* row, int bits) {
  const int first_bit = threadIdx.x % 4 * 4 * bits;
  auto unpack = [&](uint32_t word) {
    const uint32_t low = __shfl_sync(kWholeWarp, word, first_bit / 32, 4);
    const uint32_t high = __shfl_sync(kWholeWarp, word, first_bit / 32 + 1, 4);
    const uint32_t codes = __funnelshift_r(low, high, first_bit % 32);
    uint32_t bytes = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) bytes |= (codes >> i * bits & ((1u << bits) - 1)) << 8 * i;
    return bytes;
  };
  const uint4 packed = load_matrices(row);
  return {unpack(packed.x), unpack(packed.y), unpack(packed.z), unpack(packed.w)};
}

}  // namespace jaxmma::ptx::model
