// Checked buffers as kernels see them. Offsets are 64-bit; one dimension fits in an int.
#pragma once

#include <cstdint>

#include "common/codecs.h"
#include "common/formats.h"

namespace jaxmma {

JAXMMA_INLINE bool is_aligned(const void* pointer, int64_t stride = 0, int alignment = 16) {
  return ((reinterpret_cast<uintptr_t>(pointer) | uint64_t(stride)) & (alignment - 1)) == 0;
}

// The values data * scales * post_scale, of shape [batch, rows, K].
struct Operand {
  const uint8_t* data;      // [batch, rows, row_bytes]
  const void* scales;       // [batch, scale_rows, scale_columns], or null
  const float* post_scale;  // [batch, post_scale_rows], or null
  Encoding encoding;
  int64_t row_bytes;
  int rows;
  int scale_rows;
  int scale_columns;
  int post_scale_rows;  // 1 or rows

  JAXMMA_INLINE const uint8_t* row(int batch, int index) const {
    return data + (int64_t(batch) * rows + index) * row_bytes;
  }

  // The index in `scales` of a row's first block.
  JAXMMA_INLINE int64_t first_scale(int batch, int row) const {
    const int block = encoding.block_rows == 1 ? row : row / encoding.block_rows;
    return (int64_t(batch) * scale_rows + block) * scale_columns;
  }

  // A stored scale, for `decode_scale`.
  JAXMMA_INLINE uint32_t scale_bits(int64_t index) const {
    if (encoding.scale == ScaleType::kNone) return to_bits(1.0f);
    if (encoding.scale == ScaleType::kFloat32) return static_cast<const uint32_t*>(scales)[index];
    return static_cast<const uint8_t*>(scales)[index];
  }

  JAXMMA_INLINE const float* post_scale_address(int batch, int row) const {
    return post_scale + (int64_t(batch) * post_scale_rows + (post_scale_rows == 1 ? 0 : row));
  }

  JAXMMA_INLINE float post_scale_at(int batch, int row) const {
    return post_scale ? *post_scale_address(batch, row) : 1.0f;
  }

  // The last row stands in for those past it, whose results are never stored.
  JAXMMA_INLINE int clamp(uint32_t row) const { return row < uint32_t(rows) ? row : rows - 1; }

  // Whether the elements are narrow, in blocks of a length that some format has or in none.
  bool has_known_blocks() const {
    return is_narrow(encoding.element) &&
           (!scales || is_known_block_length(encoding.scale, encoding.block_length));
  }

  // Whether the elements are narrow, in blocks of this length and of any height.
  bool has_blocks(ScaleType scale, int length) const {
    return is_narrow(encoding.element) && encoding.scale == scale &&
           encoding.block_length == length;
  }

  // Whether the elements are narrow, with no scales but the post-scale.
  bool has_no_blocks() const { return is_narrow(encoding.element) && !scales; }

  // Whether rows are whole chunks that vector loads can read.
  JAXMMA_INLINE bool has_aligned_chunks() const {
    return is_aligned(data) && row_bytes % (2 * traits(encoding.element).bits) == 0;
  }

  JAXMMA_INLINE bool exact_in_bfloat16() const {
    if (is_narrow(encoding.element)) return encoding.scale != ScaleType::kFloat32;
    return encoding.element == Element::kBfloat16 && encoding.scale <= ScaleType::kE8M0;
  }
};

// A dense [batch, rows, columns] array of bfloat16, float16 or float32.
struct Matrices {
  void* data;
  Element element;
  int batch;
  int rows;
  int columns;

  template <class T>
  JAXMMA_INLINE T* row(int matrix, int index) const {
    return static_cast<T*>(data) + (int64_t(matrix) * rows + index) * columns;
  }

  JAXMMA_INLINE int64_t row_bytes() const { return int64_t(columns) * traits(element).bits / 8; }
  JAXMMA_INLINE bool empty() const { return batch == 0 || rows == 0 || columns == 0; }
};

// The top left of a tile of the output. Unsigned, because a tile may overhang 2^31.
struct Origin {
  int batch;
  uint32_t row;
  uint32_t column;
};

// out[b, i, j] = sum over k of lhs[b, i, k] * rhs[b, j, k]
struct Product {
  Operand lhs;
  Operand rhs;
  Matrices out;
  int k;
};

// A product of plain activations and quantized weights. K is cut into `splits` parts, whose sums
// are stored apart for the caller to add.
struct WeightProduct {
  Operand activations;
  Operand weights;
  Matrices out;  // [splits * batch, tokens, rows], or the transpose if `weights_first`
  int k;
  int batch;
  int splits;
  bool weights_first;
};

// Which MXFP8 blocks take one scale where that loses next to nothing: those of each row's 128 of K,
// or first of all those of 128 such rows. Only CUDA's quantizers for both axes obey it.
enum class Sharing : uint8_t { kNone, kRuns, kTiles };

struct Quantization {
  Matrices input;  // [batch, rows, K], or [batch, K, rows] if transposed
  Encoding format;
  bool transposed;
  bool floor_scales;
  bool has_tensor_scale;
  Sharing sharing;
  TagNumber tag;                    // For `with_format`.
  const float* given_tensor_scale;  // [batch], or null
  const uint32_t* seed;             // [batch, 2], or null

  uint8_t* data;        // [batch, rows, row_bytes]
  void* scales;         // [batch, scale_rows, scale_columns]
  float* tensor_scale;  // [batch], or null
  uint32_t* amax;       // Workspace: the magnitude behind each scale that spans a whole axis.
  int64_t row_bytes;
  int scale_rows;
  int scale_columns;

  JAXMMA_INLINE int rows() const { return transposed ? input.columns : input.rows; }
  JAXMMA_INLINE int k() const { return transposed ? input.rows : input.columns; }
};

// Multiplies groups along K by H * signs / divisor, where H is Sylvester's matrix.
struct Hadamard {
  int32_t size;  // 16, 32, or 1 for no transform.
  int32_t divisor;
  uint32_t signs;  // Bit i flips element i.
};

// One input quantized along its rows, then along its columns. One that is not wanted has no `data`.
struct BothAxes {
  Matrices input;
  Quantization quantizations[2];
  Hadamard hadamards[2];
};

struct Dequantization {
  Operand input;
  Matrices out;  // [batch, rows, K], or [batch, K, rows] if transposed
  bool transposed;
};

}  // namespace jaxmma
