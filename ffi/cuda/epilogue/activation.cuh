// The activations that kernels fuse, and their derivatives.
#pragma once

#include "cuda/common/floats.cuh"
#include "cuda/common/layer.h"

namespace jaxmma {

// x * sigmoid(a x + b x^3). That is SiLU, and also the tanh form of GELU.
class SmoothActivation {
 public:
  __device__ explicit SmoothActivation(bool gelu)
      : linear_(gelu ? kGeluLinear : 1), cubic_(gelu ? kGeluLinear * 0.044715f : 0) {}

  __device__ __forceinline__ float operator()(float x) const { return x * sigmoid(x); }

  __device__ __forceinline__ float derivative(float x) const {
    const float s = sigmoid(x);
    return s + x * (s - s * s) * (linear_ + 3 * cubic_ * x * x);
  }

 private:
  static constexpr float kGeluLinear = 1.5957691216f;  // 2 sqrt(2 / pi)
  static constexpr float kLog2OfE = 1.4426950409f;

  // Subnormals would change nothing here, and `__expf` and `__fdividef` spend time on them.
  __device__ __forceinline__ float sigmoid(float x) const {
    float power, result;
    asm("ex2.approx.ftz.f32 %0, %1;"
        : "=f"(power)
        : "f"(-x * (linear_ + cubic_ * x * x) * kLog2OfE));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1 + power));
    return result;
  }

  float linear_, cubic_;
};

// ReLU, or its square.
class Rectifier {
 public:
  __device__ explicit Rectifier(bool squared) : squared_(squared) {}

  __device__ __forceinline__ float operator()(float x) const {
    const float positive = max_or_nan(x, 0);
    return squared_ ? positive * positive : positive;
  }

  __device__ __forceinline__ float derivative(float x) const {
    return x > 0 ? (squared_ ? 2 * x : 1) : 0;
  }

 private:
  bool squared_;
};

// Calls `function` with an activation, unless there is none. Its loop then holds no branch.
template <class Function>
__device__ __forceinline__ void with_activation(Activation activation, Function function) {
  if (activation == Activation::kSilu || activation == Activation::kGelu) {
    function(SmoothActivation(activation == Activation::kGelu));
  } else if (activation != Activation::kNone) {
    function(Rectifier(activation == Activation::kRelu2));
  }
}

}  // namespace jaxmma
