// Turns vectors of floats into codes, and runs of codes into packed bytes.
#pragma once

namespace jaxmma::cpu {
namespace {

JAXMMA_STEP Ints smaller(Ints x, Ints y) { return x < y ? x : y; }
JAXMMA_STEP Ints larger(Ints x, Ints y) { return x > y ? x : y; }

// Integers that order like magnitudes, with NaN above infinity.
JAXMMA_STEP int32_t magnitude_bits(float x) { return to_bits(x) & 0x7FFFFFFF; }
JAXMMA_STEP Ints magnitude_bits(Floats x) { return Ints(x) & 0x7FFFFFFF; }
JAXMMA_STEP bool is_finite(int32_t magnitude) { return magnitude < int32_t(kInfinityBits); }

// `encode` for a vector's magnitudes. Each is added to a float whose last bit is worth one step,
// and whose low bits already hold the code of the magnitude's exponent.
template <Element kElement>
JAXMMA_STEP Ints encode_nearest(Floats x) {
  constexpr ElementTraits kType = traits(kElement);
  constexpr int kDropped = 23 - kType.mantissa_bits, kLowest = (128 - kType.bias) << 23;
  const Ints magnitude = smaller(magnitude_bits(x), Ints{} + int32_t(to_bits(kType.largest)));
  const Ints exponent = larger(magnitude & int32_t(kInfinityBits), Ints{} + kLowest);
  const Ints addend =
      exponent + (exponent >> kDropped) + ((kDropped << 23) - (kLowest >> kDropped));
  const Ints rounded = Ints(Floats(magnitude) + Floats(addend));
  return rounded & 0x7F;
}

template <int kBits>
void pack(const uint8_t* __restrict codes, int count, uint8_t* __restrict bytes) {
  if constexpr (kBits == 8) {
    std::copy_n(codes, count, bytes);
  } else if constexpr (kBits == 4) {
    for (int i = 0; i < count / 2; ++i) bytes[i] = codes[2 * i] | codes[2 * i + 1] << 4;
  } else {
    for (int i = 0; i < count / 4; ++i) {
      bytes[3 * i] = codes[4 * i] | codes[4 * i + 1] << 6;
      bytes[3 * i + 1] = codes[4 * i + 1] >> 2 | codes[4 * i + 2] << 4;
      bytes[3 * i + 2] = codes[4 * i + 2] >> 4 | codes[4 * i + 3] << 2;
    }
  }
}

void draw_noise(const RowNoise row, uint32_t column, int count, float* __restrict noise) {
  for (int i = 0; i < count / 2; ++i) {
    noise[2 * i] = row(column / 2 + i, false);
    noise[2 * i + 1] = row(column / 2 + i, true);
  }
}

}  // namespace
}  // namespace jaxmma::cpu
