// The order in which CTAs take their tiles. For host and device.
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
JAXMMA_INLINE TilePlace place_in_bands(uint32_t down, uint32_t across, uint32_t band,
                                       uint32_t cta) {
  const uint32_t top = cta / (band * across) * band, in_band = cta - top * across;
  const uint32_t height = down - top < band ? down - top : band, column = in_band / height;
  return {0, top + in_band - column * height, column};
}

// For a GEMM whose CTAs take one tile each, of any matrix.
JAXMMA_INLINE TilePlace tile_place(uint32_t down, uint32_t across, uint32_t cta) {
  constexpr uint32_t kBand = 12;
  const TilePlace place = place_in_bands(down, across, kBand, cta % (down * across));
  return {cta / (down * across), place.down, place.across};
}

}  // namespace jaxmma
