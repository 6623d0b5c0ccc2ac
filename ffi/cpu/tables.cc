#include "cpu/tables.h"

namespace jaxmma::cpu {

const Tables& Tables::get() {
  static const Tables tables;
  return tables;
}

Tables::Tables() {
  for (int byte = 0; byte < 256; ++byte) {
    for (int i = 0; is_narrow(Element(i)); ++i) {
      elements_[i][byte] = decode(Element(i), byte % (1 << traits(Element(i)).bits));
    }
    fp4_pairs_[byte][0] = decode(Element::kE2M1, byte % 16);
    fp4_pairs_[byte][1] = decode(Element::kE2M1, byte / 16);
    e8m0_[byte] = decode_e8m0(byte);
    for (ScaleType type : {ScaleType::kE8M0, ScaleType::kE4M3}) {
      Fp4Values& values = fp4_values_[type == ScaleType::kE4M3][byte];
      for (int code = 0; code < 16; ++code) {
        const uint32_t bits = to_bits(decode(Element::kE2M1, code) * decode_scale(type, byte));
        values.low_bytes[code] = uint8_t(bits >> 16);
        values.high_bytes[code] = uint8_t(bits >> 24);
      }
    }
  }
}

}  // namespace jaxmma::cpu
