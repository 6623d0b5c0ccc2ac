// The groups of a ragged product. Their sizes stay on the device, where a first kernel turns them
// into a table that is consistent whatever they are. Other kernels read only the table.
#pragma once

#include "common/views.h"

namespace jaxmma {

// Where groups are contracted, each starts at a multiple of this along K, and zeros fill the gaps.
constexpr int kGroupAlignment = 128;

JAXMMA_INLINE uint32_t aligned_length(uint32_t size) {
  return (size + kGroupAlignment - 1) / kGroupAlignment * kGroupAlignment;
}

// Up to `height` rows of one group's output, from `row`.
struct alignas(16) Strip {
  int32_t group;
  uint32_t row;
  uint32_t first;  // The group's first row or, if contracted, its first place along K.
  uint32_t size;   // The group's. It is zero in spare strips.
};

struct alignas(16) GroupTotals {
  uint32_t strips;  // Before the first spare one. Only the lowest strips have others after it.
  uint32_t rows;
};

// Either  out[0, i, j] = lhs[0, i] . rhs[group of row i, j],
// or, if contracted,  out[g, i, j] = lhs[0, i] . rhs[0, j] over group g's part of K.
struct Groups {
  const int32_t* sizes;  // [count], or null in a dense product
  int count;
  int rows;  // That the sizes divide.
  bool contracted;
  int height;
  int capacity;

  // The table.
  GroupTotals* totals;
  Strip* spans;   // [count]: each group's first strip
  Strip* strips;  // [capacity]

  JAXMMA_INLINE explicit operator bool() const { return sizes; }
};

// The most strips of this height that any sizes need.
constexpr int64_t most_strips(int64_t count, int64_t rows, int64_t height) {
  return (rows + (height - 1) * (count < rows ? count : rows)) / height;
}

// The number of matrices in each operand's data, and in the outer scales of rhs.
JAXMMA_INLINE int lhs_matrices(const Matrices& out, const Groups& groups) {
  return groups ? 1 : out.batch;
}
JAXMMA_INLINE int rhs_outer_matrices(const Matrices& out, const Groups& groups) {
  return groups ? groups.count : out.batch;
}
JAXMMA_INLINE int rhs_matrices(const Matrices& out, const Groups& groups) {
  return groups.contracted ? 1 : rhs_outer_matrices(out, groups);
}

// A tile of the output, and where its operands lie. `batch` also selects the outer scales of lhs.
struct Tile : Origin {
  uint32_t end_row;
  int lhs_matrix;
  int rhs_matrix;
  int group;  // Selects the outer scales of rhs.
  uint32_t first_k;
  uint32_t end_k;
  uint32_t terms;  // In each sum, without the zeros before `end_k`.

  JAXMMA_INLINE static Tile dense(const Product& product, Origin origin) {
    const int batch = origin.batch;
    const uint32_t k = product.k;
    return {origin, uint32_t(product.out.rows), batch, batch, batch, 0, k, k};
  }

  // The tile `offset` rows down a strip.
  JAXMMA_INLINE static Tile in_strip(const Product& product, bool contracted, Strip strip,
                                     uint32_t offset, uint32_t column) {
    const int group = strip.group;
    const uint32_t row = strip.row + offset, k = product.k;
    if (!contracted) return {{0, row, column}, strip.first + strip.size, 0, group, group, 0, k, k};
    return {{group, row, column},
            uint32_t(product.out.rows),
            0,
            0,
            group,
            strip.first,
            strip.first + aligned_length(strip.size),
            strip.size};
  }
};

// The decoding kernels and the fold's guard work on square tiles of this size.
constexpr int kDecodeTile = 128;

// Numbers those tiles row by row, through the batch or through the strips.
class DecodeTiles {
 public:
  DecodeTiles(const Matrices& out, const Groups& groups)
      : groups_(groups),
        across_(ceil_div(out.columns, kDecodeTile)),
        down_(ceil_div(groups ? groups.height : out.rows, kDecodeTile)),
        count_(int64_t(groups ? groups.capacity : out.batch) * down_ * across_) {}

  JAXMMA_INLINE int64_t count() const { return count_; }

  // A tile may have no rows: `row` is then `end_row` or more.
  JAXMMA_INLINE Tile tile(const Product& product, uint32_t number) const {
    const uint32_t outer = number / across_ / down_, row = number / across_ % down_ * kDecodeTile,
                   column = number % across_ * kDecodeTile;
    if (!groups_) return Tile::dense(product, {int(outer), row, column});
    const Strip strip = groups_.strips[outer];
    Tile tile = Tile::in_strip(product, groups_.contracted, strip, row, column);
    const uint32_t end = strip.size == 0 ? 0 : strip.row + groups_.height;
    if (end < tile.end_row) tile.end_row = end;
    return tile;
  }

 private:
  Groups groups_;
  uint32_t across_, down_;
  int64_t count_;
};

}  // namespace jaxmma
