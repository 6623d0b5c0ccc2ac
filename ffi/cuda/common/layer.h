// A layer: the products that one launch serves, and what finishes their sums.
// jaxmma/_src/core/product.py and epilogue.py are the Python counterparts.
#pragma once

#include "common/views.h"

namespace jaxmma {

enum class Activation : int32_t { kNone, kSilu, kGelu, kRelu, kRelu2 };

// How the parts of a layer belong together.
enum class Joint : int32_t {
  kSiblings,  // They share lhs, and each has its own result.
  kGate,      // Two share lhs. The one result is the first's, activated, times the second's.
  kTerms,     // The one result is their sum.
};

// For `numbers_of`, which stops at the first null.
constexpr const char* name_of(Activation activation) {
  constexpr const char* kNames[] = {"none", "silu", "gelu", "relu", "relu2", nullptr};
  return kNames[int(activation)];
}

constexpr const char* name_of(Joint joint) {
  constexpr const char* kNames[] = {"siblings", "gate", "terms", nullptr};
  return kNames[int(joint)];
}

constexpr int kMostParts = 3;

// Lets an earlier kernel decide, by a flag, which of two launches does the work.
struct Condition {
  const uint32_t* flag;  // Null if it always holds.
  bool wanted;

  JAXMMA_INLINE bool holds() const { return !flag || (*flag != 0) == wanted; }
};

// Where a gate's result goes in fp8_1x128, in place of its 16-bit buffer.
struct QuantizedResult {
  uint8_t* codes;  // [batch, rows, columns], or null
  float* scales;   // [batch, rows, blocks]
};

// Its results are activation(sums + bias) + residual. The parts' operands are encoded alike.
struct Layer {
  int count;
  Joint joint;
  Activation activation;
  bool has_epilogue;
  Condition condition;             // Only the Hopper kernels obey it.
  const void* residual;            // Like the one result, or null.
  const void* biases[kMostParts];  // [matrices, rows of rhs] of the result's type, or null
  Product parts[kMostParts];
  QuantizedResult quantized;  // Only for the FP8 GEMM on Hopper.

  // One product, with no epilogue.
  static Layer of(const Product& product) {
    return {1, Joint::kSiblings, Activation::kNone, false, {}, nullptr, {}, {product}, {}};
  }

  // The weights become rhs, on whichever side they were.
  static Layer of(const WeightProduct& product) {
    return of(Product{product.activations, product.weights, product.out, product.k});
  }

  JAXMMA_INLINE bool gated() const { return joint == Joint::kGate; }

  // The parts that have a result of their own.
  JAXMMA_INLINE int results() const { return joint == Joint::kSiblings ? count : 1; }
};

// Numbers blocks of work through a layer's results, one after the other.
class BlockNumbers {
 public:
  struct Place {
    int part;
    uint32_t block;  // Within the part.
  };

  BlockNumbers() = default;

  // `blocks(part)` is how many a result has. Handlers keep the total below 2^31.
  template <class Blocks>
  BlockNumbers(const Layer& layer, Blocks blocks) : ends_{} {
    uint32_t end = 0;
    for (int part = 0; part < kMostParts; ++part)
      ends_[part] = end += part < layer.results() ? blocks(part) : 0;
  }

  // Blocks of `height` rows of the weights. A gate and its partner each fill half of a block.
  static BlockNumbers of_rows(const Layer& layer, int height) {
    return {layer, [&](int part) {
              return ceil_div(layer.parts[part].rhs.rows, height >> layer.gated());
            }};
  }

  JAXMMA_INLINE uint32_t count() const { return ends_[kMostParts - 1]; }

  JAXMMA_INLINE Place find(uint32_t number) const {
    static_assert(kMostParts == 3);
    return number < ends_[0]   ? Place{0, number}
           : number < ends_[1] ? Place{1, number - ends_[0]}
                               : Place{2, number - ends_[1]};
  }

 private:
  uint32_t ends_[kMostParts];
};

// An MLP's hidden layer, activation(gate) * up, for the quantizer to compute as it reads the gate.
// With a cotangent, it computes the gradients of gate and of up instead. All are bfloat16.
struct Hidden {
  const void* up;  // Null if the quantizer's input is taken as it is.
  const void* cotangent;
  Activation activation;
};

}  // namespace jaxmma
