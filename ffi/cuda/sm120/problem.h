// What a launch computes, and which part of it each CTA takes. For host and device.
#pragma once

#include "cuda/common/groups.h"
#include "cuda/common/layer.h"
#include "cuda/common/tile_order.h"
#include "cuda/sm120/tile.h"

namespace jaxmma::sm120 {

static_assert(kGroupAlignment % kStep == 0, "no step may hold parts of two groups");

// A CTA's tile of the output.
struct WorkTile : Tile {
  uint32_t scale_tiles[2];  // For each side, its place in the scales' workspace.

  // The grid has a CTA for each M tile that any sizes could need.
  JAXMMA_INLINE bool is_spare() const { return row >= end_row || terms == 0; }
  JAXMMA_INLINE int steps() const { return (end_k - first_k + kStep - 1) / kStep; }
};

// A product whose rows are aligned for `CopyPlan`, and the workspace for its scales.
//
// The workspace has the tiles of each matrix of lhs, then those of rhs. Where groups divide the
// rows, a tile of lhs may start at any row, so each M tile has its own.
struct TiledProduct {
  Layer layer;       // Of one part.
  Groups groups;     // In M tiles of kTile rows.
  uint32_t* scales;  // [tiles, scale_words, 128 slots]
  int scale_words;
  bool wrong_lane;  // Makes each lane read another row's scales. Only the model obeys.

  JAXMMA_INLINE const Product& product() const { return layer.parts[0]; }
  JAXMMA_INLINE bool is_m_grouped() const { return groups && !groups.k_grouped; }

  // The tiles in a matrix of the output.
  JAXMMA_INLINE int64_t down() const { return ceil_div(product().out.rows, kTile); }
  JAXMMA_INLINE int64_t across() const { return ceil_div(product().out.columns, kTile); }

  JAXMMA_INLINE int64_t lhs_scale_tiles() const {
    return is_m_grouped() ? groups.capacity : lhs_matrices(product().out, groups) * down();
  }
  JAXMMA_INLINE int64_t scale_tiles() const {
    return lhs_scale_tiles() + rhs_matrices(product().out, groups) * across();
  }

  int64_t ctas() const {
    return (groups ? groups.capacity : product().out.batch * down()) * across();
  }

  // With groups, `down` counts M tiles.
  JAXMMA_INLINE TilePlace place_of(uint32_t cta) const {
    return tile_place(groups ? groups.capacity : down(), across(), cta);
  }

  JAXMMA_INLINE WorkTile work_tile(TilePlace place) const {
    const uint32_t column = place.across * kTile;
    const Tile tile =
        groups ? Tile::in_m_tile(product(), groups.k_grouped, groups.m_tiles[place.down], 0, column)
               : Tile::dense(product(), {int(place.matrix), place.down * kTile, column});
    const uint32_t lhs = is_m_grouped() ? place.down : tile.lhs_matrix * down() + tile.row / kTile;
    const uint32_t rhs = lhs_scale_tiles() + tile.rhs_matrix * across() + place.across;
    return {tile, {lhs, rhs}};
  }

  // The rows whose scales fill a tile of the workspace.
  struct ScaleSource {
    Side side;
    int matrix;
    uint32_t top;
    bool is_read;  // Not for a spare M tile, nor for an expert without rows.
  };

  JAXMMA_INLINE ScaleSource scale_source(uint32_t number) const {
    const Side side = number < lhs_scale_tiles() ? kLhs : kRhs;
    if (side == kLhs && is_m_grouped()) {
      const MTile m_tile = groups.m_tiles[number];
      return {kLhs, 0, m_tile.row, m_tile.size > 0};
    }
    const uint32_t own = side == kLhs ? number : number - lhs_scale_tiles();
    const uint32_t in_matrix = side == kLhs ? down() : across();
    const int matrix = own / in_matrix;
    return {side, matrix, own % in_matrix * kTile,
            !is_m_grouped() || groups.spans[matrix].size > 0};
  }
};

}  // namespace jaxmma::sm120
