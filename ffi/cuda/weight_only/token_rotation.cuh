// Rotates the tokens of a K block where they lie in shared memory, on the tensor cores.
#pragma once

#include "cuda/ptx/mma.cuh"
#include "cuda/quantize/hadamard.cuh"

namespace jaxmma {

// A quad of lanes holds a run of 32 as four vectors of four words. Sylvester's matrix has the sign
// (-1)^popcount(input & output), so each bit of an element's number can be summed over by itself:
//
//   bits           4 3    2      1          0
//   they choose    lane   word   word       half
//   summed by      mma    mma    addition   mma
//
// The matrix's columns are put in the order that gives each lane its own vector back.
class TokenRotation {
 public:
  // Groups have 16 or 32 elements.
  __device__ __forceinline__ explicit TokenRotation(int size) : factor_(rotation_factor(size)) {
    constexpr uint32_t kOnes = 0x3F803F80;
    const uint32_t input = threadIdx.x % 4, column = threadIdx.x % 32 / 4, output = column / 2;
    const uint32_t common = input & output & (size / 8 - 1);
    pair_ = kOnes ^ __popc(common) % 2 * kSigns ^ column << 31;
    if (size == kChunk && input / 2 != output / 2) pair_ = 0;
  }

  // Of bfloat16. The results are rounded, as XLA's are.
  __device__ __forceinline__ uint4 operator()(uint4 vector) const {
    uint32_t words[4];
#pragma unroll
    for (int word = 0; word < 4; word += 2) {
      float sums[4] = {};  // Over the even words, and over the odd ones.
      ptx::mma_bf16(sums, vector, {pair_, word == 0 ? pair_ : pair_ ^ kSigns});
      words[word] = rounded(sums[0] + sums[2], sums[1] + sums[3]);
      words[word + 1] = rounded(sums[0] - sums[2], sums[1] - sums[3]);
    }
    return {words[0], words[1], words[2], words[3]};
  }

 private:
  static constexpr uint32_t kSigns = 0x80008000;

  __device__ uint32_t rounded(float low, float high) const {
    return pack_pair<bfloat16>(low * factor_, high * factor_);
  }

  const float factor_;
  uint32_t pair_;  // The lane's entries for the first word of both sides.
};

}  // namespace jaxmma
