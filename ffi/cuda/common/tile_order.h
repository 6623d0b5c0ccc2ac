// The order in which a GEMM's CTAs take their tiles, if each takes one. For host and device.
#pragma once

#include "common/views.h"

namespace jaxmma {

// Counted in tiles.
struct TilePlace {
  uint32_t matrix;
  uint32_t down;
  uint32_t across;
};

// CTAs walk down a band of tiles and then across it, so that neighbours share operands in L2.
JAXMMA_INLINE TilePlace tile_place(uint32_t down, uint32_t across, uint32_t cta) {
  constexpr uint32_t kBand = 12;
  const uint32_t in_matrix = cta % (down * across), top = in_matrix / (kBand * across) * kBand;
  const uint32_t height = down - top < kBand ? down - top : kBand;
  const uint32_t in_band = in_matrix - top * across;
  return {cta / (down * across), top + in_band % height, in_band / height};
}

}  // namespace jaxmma
