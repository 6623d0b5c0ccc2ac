// How work is cut into tasks, and the kernels that do one task each.
// The cuts depend on the shapes alone, so a result has the same bits on any number of threads.
#pragma once

#include <algorithm>

#include "common/views.h"

namespace jaxmma::cpu {

constexpr int64_t round_up(int64_t size, int multiple) {
  return ceil_div(size, multiple) * multiple;
}

// Conversions

constexpr int kTileElements = 128 * 128;

// A part of a matrix in its stored order, [rows, K].
struct Tile {
  int batch, row, column;
  int rows, columns;
};

// No tile cuts a block. Tiles are wide, for long runs of memory, unless they must be tall.
class Tiling {
 public:
  Tiling(const Matrices& floats, bool transposed, int block_rows)
      : batch_(floats.batch),
        rows_(transposed ? floats.columns : floats.rows),
        k_(transposed ? floats.rows : floats.columns),
        width_(transposed || block_rows > 16 ? 128 : std::min<int64_t>(round_up(k_, 128), 1024)),
        height_(kTileElements / width_ / 16 * 16),
        across_(ceil_div(k_, width_)),
        down_(ceil_div(rows_, height_)) {}

  int64_t count() const { return batch_ * down_ * across_; }

  Tile operator[](int64_t index) const {
    const int row = index / across_ % down_ * height_, column = index % across_ * width_;
    return {int(index / across_ / down_), row, column, std::min(height_, rows_ - row),
            std::min(width_, k_ - column)};
  }

 private:
  int batch_, rows_, k_, width_, height_;
  int64_t across_, down_;
};

// Products

// Weights are decoded a slab at a time. Each span of K has sums of its own, which keeps a large
// term from absorbing many small ones.
constexpr int kSlab = 64;
constexpr int kSpan = 512;
constexpr int kTaskRows = 48;
constexpr int kTaskTokens = 64;

// A product, and the workspace where its activations are arranged as float32.
struct ArrangedProduct : WeightProduct {
  float* workspace;  // [batch][span][token][the span's length, in whole slabs]

  int64_t padded_k() const { return round_up(k, kSlab); }
  int span_length(int64_t start) const { return std::min<int64_t>(kSpan, padded_k() - start); }

  float* arranged(int matrix, int token, int64_t start) const {
    return workspace + (matrix * padded_k() + start) * activations.rows +
           int64_t(token) * span_length(start);
  }
};

// The part of the output that belongs to some rows of the weights and some tokens.
struct Patch {
  int batch, row, token;
  int rows, tokens;
};

inline int64_t count_patches(const WeightProduct& product) {
  return product.batch * ceil_div(product.activations.rows, kTaskTokens) *
         ceil_div(product.weights.rows, kTaskRows);
}

inline Patch patch_at(const WeightProduct& product, int64_t index) {
  const int rows = product.weights.rows, tokens = product.activations.rows;
  const int64_t down = ceil_div(rows, kTaskRows), across = ceil_div(tokens, kTaskTokens);
  const int row = index % down * kTaskRows, token = index / down % across * kTaskTokens;
  return {int(index / down / across), row, token, std::min(kTaskRows, rows - row),
          std::min(kTaskTokens, tokens - token)};
}

template <Element kElementType, ScaleType kScaleType>
struct WeightFormat {
  static constexpr Element kElement = kElementType;
  static constexpr ScaleType kScale = kScaleType;
};

// Calls `function` with the weights' format as a type, if there is a kernel for it.
template <class Function>
bool with_weight_format(const Operand& weights, Function&& function) {
  const Element element = weights.encoding.element;
  const ScaleType scale = weights.encoding.scale;
  auto call_if = [&](auto format) {
    return element == format.kElement && scale == format.kScale && (function(format), true);
  };
  auto call_if_mx = [&](auto tag) {
    return call_if(WeightFormat<decltype(tag)::value, ScaleType::kE8M0>{});
  };
  return weights.has_standard_blocks() &&
         (with_narrow_element(element, call_if_mx) ||
          call_if(WeightFormat<Element::kE2M1, ScaleType::kE4M3>{}) ||
          call_if(WeightFormat<Element::kE4M3, ScaleType::kFloat32>{}) ||
          call_if(WeightFormat<Element::kE4M3, ScaleType::kNone>{}));
}

// The kernels, as compiled for one instruction set.
struct Kernels {
  void (*measure)(const Quantization&, const Tile&);
  void (*quantize)(const Quantization&, const Tile&);
  void (*dequantize)(const Dequantization&, const Tile&);
  void (*arrange)(const ArrangedProduct&, int batch, int token);
  void (*multiply)(const ArrangedProduct&, const Patch&);
};

extern const Kernels kPortable;
#ifdef __x86_64__
extern const Kernels kAvx2;
#endif

}  // namespace jaxmma::cpu
