// The order in which persistent clusters visit the output's tiles.
#pragma once

#include "cuda/common/accumulators.cuh"
#include "cuda/common/launchers.h"
#include "cuda/common/tile_order.h"

namespace jaxmma::sm90 {

// A tile of one of a layer's results.
struct PartTile : Tile {
  int part;
};

// Clusters walk down a band of rows and then across it, so that those running at one time cover
// a near-square patch and share operands in L2. In a grouped product they walk the M tiles, as if
// those were the rows of one matrix. A layer's results lie side by side.
class Scheduler {
 public:
  // The CTAs of a cluster lie one above the other, and share rhs.
  Scheduler(const Layer& layer, const Groups& groups, Tiling tiling)
      : groups_(groups),
        columns_(BlockNumbers::of_rows(layer, tiling.width)),
        height_(kTileRows * tiling.cluster),
        width_(tiling.width >> layer.gated()),
        down_(groups ? groups.capacity : ceil_div(layer.parts[0].out.rows, height_)),
        across_(columns_.count()),
        band_(kBandRows / height_),
        most_tiles_(int64_t(groups ? 1 : layer.parts[0].out.batch) * down_ * across_) {}

  int64_t most_tiles() const { return most_tiles_; }

  template <bool kGrouped>
  __device__ __forceinline__ uint32_t count() const {
    return kGrouped ? groups_.totals->m_tiles * across_ : most_tiles_;
  }

  template <class Config>
  __device__ __forceinline__ PartTile tile(const Product& product, uint32_t index,
                                           uint32_t rank) const {
    constexpr bool kGrouped = Config::kGrouped;
    const uint32_t down = kGrouped ? groups_.totals->m_tiles : down_;
    const uint32_t batch = kGrouped ? 0 : index / (down * across_),
                   in_matrix = index - batch * down * across_;
    const auto [_, row, column] = place_in_bands(down, across_, band_, in_matrix);
    const auto [part, block] =
        Config::kLayer ? columns_.find(column) : BlockNumbers::Place{0, column};
    if constexpr (kGrouped) {
      return {Tile::in_m_tile(product, groups_.k_grouped, groups_.m_tiles[row], rank * kTileRows,
                              block * width_),
              part};
    }
    // TMA is slow to fill rows past the edge. So the last tiles move up, and store some rows twice.
    const uint32_t lowest = max(product.out.rows - kTileRows, 0);
    const Origin origin{int(batch), min(row * height_ + rank * kTileRows, lowest), block * width_};
    return {Tile::dense(product, origin), part};
  }

 private:
  static constexpr uint32_t kBandRows = 2048;

  Groups groups_;
  BlockNumbers columns_;
  uint32_t height_, width_;        // A cluster's outputs.
  uint32_t down_, across_, band_;  // In clusters.
  int64_t most_tiles_;
};

}  // namespace jaxmma::sm90
