// Quantizes one tile, along either axis. Each step is a plain loop over the shared codecs, which
// the compiler vectorizes.
#pragma once

#include "cpu/kernels/floats.h"

namespace jaxmma::cpu {
namespace {

constexpr int kLongestRun = 1024;

// Integers that order like magnitudes, with NaN above infinity.
JAXMMA_STEP int32_t magnitude_bits(float x) { return to_bits(x) & 0x7FFFFFFF; }
JAXMMA_STEP bool is_finite(int32_t magnitude) { return magnitude < int32_t(kInfinityBits); }

void raise_to(uint32_t* maximum, uint32_t value) {
  uint32_t seen = __atomic_load_n(maximum, __ATOMIC_RELAXED);
  while (seen < value && !__atomic_compare_exchange_n(maximum, &seen, value, true, __ATOMIC_RELAXED,
                                                      __ATOMIC_RELAXED)) {
  }
}

// The first pass, for scales that span more than a tile. Its tiles follow the input's own order.
void measure(const Quantization& q, const Tile& tile) {
  const bool nvfp4 = q.format.scale == ScaleType::kE4M3;
  const bool per_row = !nvfp4 && q.format.block_rows == 1;
  const int32_t limit = nvfp4 ? kInfinityBits - 1 : INT32_MAX;  // NVFP4 takes the finite values.
  uint32_t* maxima = q.maxima + int64_t(tile.batch) * (per_row ? q.rows() : 1);
  float values[kLongestRun];
  int32_t largest[kLongestRun] = {};
  for (int row = tile.row; row < tile.row + tile.rows; ++row) {
    read_run(q.input, tile.batch, row, tile.column, tile.columns, values);
    int32_t in_row = 0;
    for (int i = 0; i < tile.columns; ++i) {
      const int32_t bits = magnitude_bits(values[i]) > limit ? 0 : magnitude_bits(values[i]);
      largest[i] = std::max(largest[i], bits);
      in_row = std::max(in_row, bits);
    }
    if (!per_row || !q.transposed) raise_to(maxima + (per_row ? row : 0), in_row);
  }
  if (per_row && q.transposed) {
    for (int i = 0; i < tile.columns; ++i) raise_to(maxima + tile.column + i, largest[i]);
  }
}

template <int kBits>
void pack(const uint8_t* __restrict codes, int count, uint8_t* __restrict bytes) {
  if constexpr (kBits == 8) {
    std::copy_n(codes, count, bytes);
  } else if constexpr (kBits == 4) {
    for (int i = 0; i < count / 2; ++i) bytes[i] = codes[2 * i] | codes[2 * i + 1] << 4;
  } else {
    for (int i = 0; i < count / 4; ++i) {
      bytes[3 * i] = codes[4 * i] | codes[4 * i + 1] << 6;
      bytes[3 * i + 1] = codes[4 * i + 1] >> 2 | codes[4 * i + 2] << 4;
      bytes[3 * i + 2] = codes[4 * i + 2] >> 4 | codes[4 * i + 3] << 2;
    }
  }
}

template <Element kElement>
void encode_rows(const Quantization& q, const Tile& tile, int width, const float* values) {
  constexpr int kBits = traits(kElement).bits;
  const int64_t first_byte = int64_t(tile.column) * kBits / 8;
  const int count = std::min<int64_t>(width, (q.row_bytes - first_byte) * 8 / kBits);
  const uint32_t first_pair = tile.column / 2;
  uint8_t codes[kLongestRun];
  for (int row = tile.row; row < tile.row + tile.rows; ++row, values += width) {
    if (q.seed) {
      const RowNoise noise(q.seed + 2 * int64_t(tile.batch), row);
      for (int i = 0; i < width; ++i) {
        codes[i] = encode(kElement, values[i], noise(first_pair + (i >> 1), i & 1));
      }
    } else {
      for (int i = 0; i < width; ++i) codes[i] = encode(kElement, values[i]);
    }
    pack<kBits>(codes, count,
                q.data + (int64_t(tile.batch) * q.rows() + row) * q.row_bytes + first_byte);
  }
}

// A tile as a list of blocks of one row each. Those under a larger block get the same scale.
template <ScaleType kScale>
class Blocks {
 public:
  Blocks(const Quantization& q, const Tile& tile)
      : q_(q), tile_(tile), across_(ceil_div(tile.columns, kLength)), count_(tile.rows * across_) {}

  void quantize() {
    const int width = across_ * kLength;
    read_tile(q_.input, q_.transposed, tile_, width, values_);
    q_.format.block_length ? find_largest() : look_up_largest();
    choose_scales();
    store_scales();
    scale_values();
    with_narrow_element(q_.format.element, [&](auto element) {
      encode_rows<decltype(element)::value>(q_, tile_, width, values_);
    });
  }

 private:
  static constexpr int kLength = standard_block_length(kScale);
  static constexpr int kMost = kTileElements / kLength;
  using Stored = std::conditional_t<kScale == ScaleType::kFloat32, float, uint8_t>;

  int block_rows() const { return q_.format.block_rows ? q_.format.block_rows : q_.rows(); }

  void find_largest() {
    for (int block = 0; block < count_; ++block) {
      int32_t largest = 0;
#pragma GCC unroll 1  // Unrolled first, it would not be vectorized.
      for (int i = 0; i < kLength; ++i) {
        largest = std::max(largest, magnitude_bits(values_[block * kLength + i]));
      }
      largest_[block] = largest;
    }
    const int group = block_rows() * across_;
    for (int first = 0; group != across_ && first < count_; first += group) {
      int32_t* blocks = largest_ + first;
      const int count = std::min(group, count_ - first);
      for (int i = count - 1; i >= across_; --i) {
        blocks[i - across_] = std::max(blocks[i - across_], blocks[i]);
      }
      for (int i = across_; i < count; ++i) blocks[i] = blocks[i - across_];
    }
  }

  void look_up_largest() {
    const uint32_t* maxima = q_.maxima + int64_t(tile_.batch) * q_.scale_rows;
    for (int row = 0; row < tile_.rows; ++row) {
      std::fill_n(largest_ + row * across_, across_, maxima[(tile_.row + row) / block_rows()]);
    }
  }

  float tensor_scale() const {
    const int batch = tile_.batch;
    return q_.given_tensor_scale ? q_.given_tensor_scale[batch]
                                 : nvfp4_tensor_scale(from_bits(q_.maxima[batch]));
  }

  // A factor multiplies an MX block, and divides any other.
  void choose_scales() {
    const int count = count_;
    if constexpr (kScale == ScaleType::kE8M0) {
      const Element element = q_.format.element;
      const bool floor = q_.floor_scales;
      with_narrow_element(element, [&](auto tag) { choose_mx<decltype(tag)::value>(floor); });
    } else if constexpr (kScale == ScaleType::kE4M3) {
      const float outer = tensor_scale();
      const bool round_up = q_.seed;
      if (tile_.row == 0 && tile_.column == 0) q_.tensor_scale[tile_.batch] = outer;
      for (int i = 0; i < count; ++i) {
        const float ratio = nvfp4_ratio(from_bits(largest_[i]), 6 * outer);
        const uint32_t code =
            round_up ? encode(Element::kE4M3, ratio, 0.0f) : encode(Element::kE4M3, ratio);
        factors_[i] = decode(Element::kE4M3, code) * outer;
        scales_[i] = is_finite(largest_[i]) ? code : 0x7F;
      }
    } else {
      for (int i = 0; i < count; ++i) {
        factors_[i] = ratio_or_one(from_bits(largest_[i]), traits(Element::kE4M3).largest);
        scales_[i] = is_finite(largest_[i]) ? factors_[i] : from_bits(kNanBits);
      }
    }
  }

  template <Element kElement>
  void choose_mx(bool floor) {
    for (int i = 0, count = count_; i < count; ++i) {
      const bool finite = is_finite(largest_[i]);
      const int byte = mx_scale(kElement, finite ? from_bits(largest_[i]) : 0.0f, floor);
      factors_[i] = power_of_two(127 - byte);
      scales_[i] = finite ? byte : 255;
    }
  }

  // Each scale is stored by the tile that holds its block's first element.
  void store_scales() const {
    const bool whole_axis = q_.format.block_length == 0;
    if (whole_axis && tile_.column != 0) return;
    const int height = block_rows();
    for (int64_t row = round_up(tile_.row, height); row < tile_.row + tile_.rows; row += height) {
      const int64_t first =
          (int64_t(tile_.batch) * q_.scale_rows + row / height) * q_.scale_columns;
      std::copy_n(scales_ + (row - tile_.row) * across_, whole_axis ? 1 : across_,
                  static_cast<Stored*>(q_.scales) + first + tile_.column / kLength);
    }
  }

  void scale_values() {
    for (int block = 0, count = count_; block < count; ++block) {
      const float factor = factors_[block];
      const bool keep = is_finite(largest_[block]) && factor != 0;
      for (int i = 0; i < kLength; i += kLanes) {
        float* place = values_ + block * kLength + i;
        const Floats x = load<Floats>(place);
        store(place, !keep ? Floats{} : kScale == ScaleType::kE8M0 ? x * factor : x / factor);
      }
    }
  }

  const Quantization& q_;
  const Tile tile_;
  const int across_, count_;
  alignas(64) float values_[kTileElements];
  int32_t largest_[kMost];
  float factors_[kMost];
  Stored scales_[kMost];
};

void quantize(const Quantization& q, const Tile& tile) {
  switch (q.format.scale) {
    case ScaleType::kE8M0:
      return Blocks<ScaleType::kE8M0>(q, tile).quantize();
    case ScaleType::kE4M3:
      return Blocks<ScaleType::kE4M3>(q, tile).quantize();
    default:
      return Blocks<ScaleType::kFloat32>(q, tile).quantize();
  }
}

}  // namespace
}  // namespace jaxmma::cpu
