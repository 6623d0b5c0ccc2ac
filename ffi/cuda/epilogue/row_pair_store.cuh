// Finishes and stores the sums of an even row of a layer's weights and the next, for two
// neighbouring tokens. With a gate, those are a row of the gate and the same row of its partner.
#pragma once

#include "cuda/epilogue/activation.cuh"
#include "cuda/epilogue/direct_store.cuh"
#include "cuda/epilogue/finish.cuh"
#include "cuda/ptx/global.cuh"
#include "cuda/weight_only/work_tile.cuh"

namespace jaxmma {

class RowPairStore {
 public:
  // Loads all that the epilogue needs.
  __device__ __forceinline__ RowPairStore(const WeightProduct& product, const Layer& layer,
                                          int part, const WorkTile& work, uint32_t row,
                                          uint32_t token)
      : product_(product),
        layer_(layer),
        out_(layer.parts[part].out),
        tokens_(work.end_token - int(token)) {
    const bool gated = layer.gated(), transposed = product.weights_first;
    row >>= gated;
    rows_ = min(layer.parts[part].rhs.rows - int(row), gated ? 1 : 2);
    first_ = (int64_t(work.matrix) * out_.rows + (transposed ? row : token)) * out_.columns +
             (transposed ? token : row);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Operand &x = product.activations, &weights = layer.parts[gated ? i : part].rhs;
      const int own = weights.clamp(gated ? row : row + i);
      const void* bias = layer.biases[gated ? i : part];
      row_scales_[i] = weights.post_scale_at(work.group, own);
      token_scales_[i] = x.post_scale_at(work.batch, x.clamp(token + i));
      biases_[i] =
          bias ? load_wide(bias, product.out.element, int64_t(work.group) * weights.rows + own) : 0;
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const bool wanted = layer.residual && i < tokens_ && j < rows_;
        residuals_[i][j] =
            wanted ? load_wide(layer.residual, product.out.element, place(i) + j) : 0;
      }
    }
  }

  // `token` is 0 or 1.
  __device__ __forceinline__ void store(int token, float first, float second) const {
    if (rows_ <= 0 || token >= tokens_) return;
    float sums[] = {finish_sum(first, row_scales_[0], token_scales_[token]),
                    finish_sum(second, row_scales_[1], token_scales_[token])};
    if (layer_.has_epilogue) apply_epilogue(sums, token);
    const bool transposed = product_.weights_first;
    with_wide_type(product_.out.element, [&](auto value) {
      using T = decltype(value);
      T* target = static_cast<T*>(out_.data) + place(token);
      if (rows_ == 2 && !transposed && is_aligned(target, 0, 2 * sizeof(T)))
        return store_pair(target, sums[0], sums[1]);
      target[0] = T(sums[0]);
      if (rows_ == 2) target[transposed ? out_.columns : 1] = T(sums[1]);
    });
  }

 private:
  __device__ int64_t place(int token) const {
    return first_ + token * (product_.weights_first ? 1 : out_.columns);
  }

  __device__ __forceinline__ void apply_epilogue(float (&sums)[2], int token) const {
    sums[0] += biases_[0], sums[1] += biases_[1];
    const float partner = sums[1];
    with_activation(layer_.activation, [&](auto function) {
      sums[0] = function(sums[0]), sums[1] = function(sums[1]);
    });
    if (layer_.gated()) sums[0] *= partner;
    sums[0] += residuals_[token][0], sums[1] += residuals_[token][1];
  }

  const WeightProduct& product_;
  const Layer& layer_;
  const Matrices& out_;
  const int tokens_;  // That exist, from its first.
  int rows_;          // Of the outputs for each token.
  int64_t first_;     // Its place in the result.
  float row_scales_[2], token_scales_[2], biases_[2], residuals_[2][2];
};

// The same without branches, whose targets a kernel this short would have to fetch.
class UsualRowPairStore {
 public:
  // bfloat16 pairs with perhaps a residual, or a smooth gate. Only the weights have post-scales.
  static bool serves(const WeightProduct& product, const Layer& layer) {
    const bool smooth =
        layer.activation == Activation::kSilu || layer.activation == Activation::kGelu;
    bool usual = !product.weights_first && !product.activations.post_scale &&
                 product.out.element == Element::kBfloat16 &&
                 (layer.gated() ? smooth : layer.activation == Activation::kNone);
    for (int i = 0; i < layer.count; ++i) {
      const Matrices& out = layer.parts[i].out;
      const Operand &weights = layer.parts[i].rhs, &first = product.weights;
      usual &= !layer.biases[i] && is_aligned(out.data, out.row_bytes(), 4) &&
               !weights.post_scale == !first.post_scale &&
               (weights.post_scale_rows == 1) == (first.post_scale_rows == 1);
    }
    return usual;
  }

  __device__ __forceinline__ UsualRowPairStore(const Digest& digest, int part, const WorkTile& work,
                                               uint32_t row, uint32_t token)
      : digest_(digest), columns_(digest.weights.rows[part]) {
    const ResultsDigest& results = digest.results;
    row >>= digest.weights.halving;
    tokens_ = row < columns_ ? work.end_token - int(token) : 0;
    const int64_t first = (int64_t(work.matrix) * digest.tokens.rows + token) * columns_ + row;
    target_ = static_cast<bfloat16*>(results.data[part]) + first;
    const auto* residual = static_cast<const uint32_t*>(results.residual) + first / 2;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      residuals_[i] =
          ptx::ld_global_if(results.residual && i < tokens_, residual + i * columns_ / 2);
      scales_[i] = 1;
    }
    if (!results.post_scales[0] || tokens_ <= 0) return;
    const int64_t index = results.scales_rows ? int64_t(work.group) * columns_ + row : work.group;
    const float* own = results.post_scales[part] + index;
    scales_[0] = *own;
    scales_[1] = *(gated() ? results.post_scales[1] + index : own + results.scales_rows);
  }

  __device__ __forceinline__ void store(int token, float first, float second) const {
    first = finish_sum(first, scales_[0], 1), second = finish_sum(second, scales_[1], 1);
    bfloat16* target = target_ + token * columns_;
    if (gated()) {
      const bfloat16 product = SmoothActivation(digest_.results.gelu)(first) * second;
      if (token < tokens_) *target = product;
    } else {
      const float2 residual = unpack_pair(residuals_[token], true);
      ptx::st_global_if(token < tokens_, reinterpret_cast<uint32_t*>(target),
                        pack_pair<bfloat16>(first + residual.x, second + residual.y));
    }
  }

 private:
  __device__ bool gated() const { return digest_.weights.halving; }

  const Digest& digest_;
  const uint32_t columns_;
  int tokens_;  // That exist, from its first, or none if its rows do not.
  bfloat16* target_;
  uint32_t residuals_[2];
  float scales_[2];
};

}  // namespace jaxmma
