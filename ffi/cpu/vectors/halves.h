// A chunk of narrow codes as float16, which x86 widens in one instruction, subnormals included.
//
//   e4m3      s eeee mmm           The fields meet at the binary point. The exponent keeps its
//   float16   s 0eeee mmm0000000   own bias, so the value is too small by `shrinkage`.
#pragma once

#include "cpu/vectors/common.h"

namespace jaxmma::cpu {
namespace {

constexpr float shrinkage(Element element) { return 1 << (15 - traits(element).bias); }

// A load that fills both halves of a register costs less than a move from one to the other.
JAXMMA_STEP __m256i in_both_halves(const void* bytes) {
  return _mm256_broadcastsi128_si256(load<__m128i>(bytes));
}

// Each lane gets a code in its top bits, above other codes' bits.
template <Element kElement>
JAXMMA_STEP __m256i spread_codes(const uint8_t* codes) {
  const __m256i first_eight = _mm256_set1_epi64x(load<int64_t>(codes));
  if constexpr (traits(kElement).bits == 4) {
    const __m256i bytes = _mm256_setr_epi16(0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7);
    return _mm256_mullo_epi16(_mm256_shuffle_epi8(first_eight, bytes),
                              _mm256_set1_epi32(1 << 12 | 1 << 8 << 16));
  } else {
    const __m256i last_eight = _mm256_set1_epi64x(load<int64_t>(codes + 4));
    const __m256i pairs = _mm256_setr_epi8(0, 1, 0, 1, 1, 2, 1, 2, 3, 4, 3, 4, 4, 5, 4, 5,  //
                                           2, 3, 2, 3, 3, 4, 3, 4, 5, 6, 5, 6, 6, 7, 6, 7);
    const __m256i shifts =
        _mm256_broadcastq_epi64(_mm_setr_epi16(1 << 10, 1 << 4, 1 << 6, 1, 0, 0, 0, 0));
    const __m256i both = _mm256_blend_epi32(first_eight, last_eight, 0xF0);
    return _mm256_mullo_epi16(_mm256_shuffle_epi8(both, pairs), shifts);
  }
}

template <Element kElement>
JAXMMA_STEP __m256i to_halves(const uint8_t* codes) {
  constexpr ElementTraits kType = traits(kElement);
  constexpr int kLowestBit = 10 - kType.mantissa_bits;
  if constexpr (kType.bits == 8) {
    const __m256i places =
        _mm256_setr_epi8(-1, 0, -1, 1, -1, 2, -1, 3, -1, 4, -1, 5, -1, 6, -1, 7,  //
                         -1, 8, -1, 9, -1, 10, -1, 11, -1, 12, -1, 13, -1, 14, -1, 15);
    const __m256i top = _mm256_shuffle_epi8(in_both_halves(codes), places);
    if constexpr (kElement == Element::kE5M2) return top;
    const __m256i x = _mm256_srai_epi16(top, 1);
    // Bit 14 is a copy of the sign. This clears it, except that NaN's carry sets it.
    const __m256i carried = _mm256_add_epi16(x, _mm256_set1_epi16(1 << kLowestBit));
    return x ^ (carried & _mm256_set1_epi16(1 << 14));
  } else {
    constexpr int kFields = ((1 << (kType.bits - 1)) - 1) << kLowestBit;
    return _mm256_srai_epi16(spread_codes<kElement>(codes), 16 - kType.bits - kLowestBit) &
           _mm256_set1_epi16(INT16_MIN | kFields);
  }
}

}  // namespace
}  // namespace jaxmma::cpu
