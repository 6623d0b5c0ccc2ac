// What the instruction sets' vectors share. Each of the other files here defines:
//
//   Floats, kLanes   a vector
//   multiply_add     a * b + c
//   sum              of a vector's lanes
//   decode_chunk     16 codes times a scale, in order
//   Fp4Slab          a faster way to decode a slab of FP4 in some other order, or void
#pragma once

namespace jaxmma::cpu {
namespace {

using Quad = float __attribute__((vector_size(16)));

template <class T>
JAXMMA_STEP T load(const void* source) {
  T value;
  memcpy(&value, source, sizeof(T));
  return value;
}

template <class T>
JAXMMA_STEP void store(void* destination, T value) {
  memcpy(destination, &value, sizeof(T));
}

JAXMMA_STEP float sum(Quad x) {
  x += Quad{x[2], x[3], x[2], x[3]};
  return x[0] + x[1];
}

constexpr int bytes_of(Element element, int count) { return count * traits(element).bits / 8; }

}  // namespace
}  // namespace jaxmma::cpu
