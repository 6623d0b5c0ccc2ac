// The codecs' answers for every code, for kernels that look them up.
#pragma once

#include "common/codecs.h"

namespace jaxmma::cpu {

// The 16 values of an FP4 block under one scale, which bfloat16 holds exactly.
struct alignas(32) Fp4Values {
  uint8_t low_bytes[16];
  uint8_t high_bytes[16];
};

class Tables {
 public:
  // The first call needs subnormal arithmetic, as every task has it.
  static const Tables& get();

  const float* elements(Element element) const { return elements_[int(element)]; }
  const float* fp4_pair(uint8_t byte) const { return fp4_pairs_[byte]; }

  // For the scale types of one byte.
  float scale(ScaleType type, uint8_t byte) const {
    return type == ScaleType::kE8M0 ? e8m0_[byte] : elements(Element::kE4M3)[byte];
  }
  const Fp4Values& fp4_values(ScaleType type, uint8_t byte) const {
    return fp4_values_[type == ScaleType::kE4M3][byte];
  }

 private:
  Tables();

  Fp4Values fp4_values_[2][256];
  float elements_[int(Element::kBfloat16)][256];
  float fp4_pairs_[256][2];
  float e8m0_[256];
};

}  // namespace jaxmma::cpu
