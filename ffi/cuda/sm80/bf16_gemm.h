// The GEMM on bfloat16 operands, for sm_80 and later.
#pragma once

#include "cuda/common/launchers.h"

namespace jaxmma::sm80 {

constexpr int kBf16TileRows = 128;

// The length of K after which a promoting GEMM moves its sums to float32 registers.
constexpr int kPromotedK = 128;

// Rows are aligned. If it `promotes`, an operand may have a float32 scale for each kPromotedK.
struct Bf16Product {
  Product product;
  Groups groups;  // In M tiles of kBf16TileRows.
  bool promotes;

  // The matrices of rhs that its `data` holds. The outputs that need others are left alone.
  int first_matrix;
  int end_matrix;
};

cudaError_t launch_bf16_gemm(const Bf16Product& problem, cudaStream_t stream);

}  // namespace jaxmma::sm80
