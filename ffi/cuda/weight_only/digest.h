// All that the few-token kernel usually reads of its arguments, in a few lines of constant memory.
// Each launch has to fetch its lines anew, one after the other, and a product this short shows
// that.
#pragma once

#include "cuda/common/launchers.h"

namespace jaxmma {

// One for each part of a layer. Choosing among them reads nothing that depends on the choice.
template <class T>
struct PerPart {
  T values[kMostParts];

  JAXMMA_INLINE T operator[](int part) const {
    static_assert(kMostParts == 3);
    const T first = values[0], second = values[1], third = values[2];
    return part == 0 ? first : part == 1 ? second : third;
  }
};

struct TokensDigest {
  const uint8_t* data;
  uint32_t row_bytes;
  int rows;
  int k;
  bool float16;

  explicit TokensDigest(const WeightProduct& product)
      : data(product.activations.data),
        row_bytes(product.activations.row_bytes),
        rows(product.activations.rows),
        k(product.k),
        float16(product.activations.encoding.element == Element::kFloat16) {}
};

struct WeightsDigest {
  PerPart<const uint8_t*> data{}, scales{};
  int64_t to_odd_row;  // From the even row of a tile before it.
  PerPart<int> rows{};
  uint32_t row_bytes;
  uint32_t scale_row_bytes;
  uint32_t halving;  // A shift from a tile's rows to one weight's: 1 with a gate.
  bool square;       // Whether a row of scales serves several rows.

  explicit WeightsDigest(const Layer& layer) : halving(layer.gated()) {
    const Operand& first = layer.parts[0].rhs;
    row_bytes = first.row_bytes, square = first.encoding.block_rows != 1;
    to_odd_row = layer.gated() ? layer.parts[1].rhs.data - first.data : row_bytes;
    scale_row_bytes = first.scale_columns * (first.encoding.scale == ScaleType::kFloat32 ? 4 : 1);
    for (int i = 0; i < layer.count; ++i) {
      const Operand& own = layer.parts[i].rhs;
      data.values[i] = own.data, rows.values[i] = own.rows;
      scales.values[i] = static_cast<const uint8_t*>(own.scales);
    }
  }
};

// For the results that `UsualRowPairStore` serves.
struct ResultsDigest {
  PerPart<void*> data{};
  PerPart<const float*> post_scales{};
  const void* residual;
  bool gelu;
  bool scales_rows;  // Whether each row has a post-scale of its own.

  explicit ResultsDigest(const Layer& layer)
      : residual(layer.residual),
        gelu(layer.activation == Activation::kGelu),
        scales_rows(layer.parts[0].rhs.post_scale_rows != 1) {
    for (int i = 0; i < layer.count; ++i) {
      data.values[i] = layer.parts[i].out.data;
      post_scales.values[i] = layer.parts[i].rhs.post_scale;
    }
  }
};

struct Digest {
  TokensDigest tokens;
  WeightsDigest weights;
  ResultsDigest results;
};

}  // namespace jaxmma
