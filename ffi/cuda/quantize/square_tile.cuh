// Quantizes a bfloat16 tile to e4m3 along both axes, in far fewer instructions than a staged
// tile takes. A thread keeps an 8 x 8 square in registers, which serves either axis without being
// transposed, and one thread chooses the scales of each line: a row or a column.
//
// It gives the bits of quantize_tile.cuh, to which it leaves any tile with unusual magnitudes.
#pragma once

#include "cuda/quantize/both_axes_tile.cuh"

namespace jaxmma {

class SquareTile {
 public:
  static constexpr int kSide = kPerVector<bfloat16>;
  using Square = uint4[kSide];

 private:
  static constexpr int kSquaresPerLine = kStagedSize / kSide;
  static constexpr int kMxBlock = kLanesPerBlock * kChunk, kBlocks = kStagedSize / kMxBlock;

 public:
  // Arrays of two have an entry for each axis.
  struct Storage {
    union {
      QuantizeStorage<bfloat16> staged;
      uint4 columns[kStagedSize][kStagedSize / kChunk];  // Their codes.
    };
    uint4 maxima[2][kSquaresPerLine][kSquaresPerLine + 1];  // Of each square's part of each line.
    union alignas(16) {
      Divisor divisors[kStagedSize];
      float factors[kBlocks][kStagedSize];
    } lines[2];
    uint32_t per_warp[kStagedThreads / 32];
  };

  static bool serves(const BothAxes& both) {
    bool fits = both.input.element == Element::kBfloat16 &&
                is_aligned(both.input.data, both.input.row_bytes());
    for (int axis : {0, 1}) {
      const Quantization& q = both.quantizations[axis];
      fits &= !q.data || (is_aligned(q.data) && !q.seed && both.hadamards[axis].size == 1 &&
                          (find_format(q.format) == kMxfp8 || find_format(q.format) == kFp8Runs ||
                           find_format(q.format) == kFp8Tiles));
    }
    return fits;
  }

  __device__ __forceinline__ SquareTile(const BothAxesTile& tile, Storage& shared)
      : tile_(tile), shared_(shared) {}

  // Row i of the thread's square, in an array that is shaped like the input. It is zero outside.
  __device__ __forceinline__ uint4 load(const void* array, int i) const {
    const Matrices& shape = tile_.input;
    const int row = tile_.place.first_row + down() * kSide,
              column = tile_.place.first_k + across() * kSide;
    const auto* source = static_cast<const bfloat16*>(array) +
                         (int64_t(tile_.place.batch) * shape.rows + row) * shape.columns + column;
    return i < (column < shape.columns ? shape.rows - row : 0)
               ? *reinterpret_cast<const uint4*>(source + int64_t(i) * shape.columns)
               : uint4{};
  }

  __device__ __forceinline__ void quantize(const BothAxes& both, const Square& square) const {
    publish_maxima(square);
    __syncthreads();
    const int axis = threadIdx.x / kStagedSize;
    const Quantization& own = both.quantizations[axis];
    const LineScales scales = own.data ? choose_scales(own, axis) : LineScales{0, true};
    if (!__syncthreads_and(scales.usual)) return quantize_staged(both, square);
    if (own.data) store_scales(own, axis, scales.stored);
    if (both.quantizations[1].data) round_columns(both.quantizations[1], square);
    if (both.quantizations[0].data) round_rows(both.quantizations[0], square);
    if (both.quantizations[1].data) store_columns(both.quantizations[1]);
  }

 private:
  static constexpr int kMxfp8 = find_format({Element::kE4M3, ScaleType::kE8M0, 1, kMxBlock}),
                       kFp8Runs =
                           find_format({Element::kE4M3, ScaleType::kFloat32, 1, kStagedSize}),
                       kFp8Tiles = find_format(
                           {Element::kE4M3, ScaleType::kFloat32, kStagedSize, kStagedSize});

  struct LineScales {
    uint32_t stored;  // A float32, or four e8m0.
    bool usual;
  };

  // The place of the thread's square, in squares.
  __device__ static int down() { return threadIdx.x / kSquaresPerLine; }
  __device__ static int across() { return threadIdx.x % kSquaresPerLine; }

  __device__ static bool is_mx(const Quantization& q) { return q.format.scale == ScaleType::kE8M0; }

  // The larger magnitudes of two pairs of bfloat16, or NaN.
  __device__ __forceinline__ static uint32_t larger(uint32_t a, uint32_t b) {
    return bit_cast<uint32_t>(
        __hmax2_nan(__habs2(bit_cast<__nv_bfloat162>(a)), __habs2(bit_cast<__nv_bfloat162>(b))));
  }
  __device__ __forceinline__ static uint32_t largest(uint4 pairs) {
    return larger(larger(pairs.x, pairs.y), larger(pairs.z, pairs.w));
  }

  __device__ __forceinline__ void publish_maxima(const Square& square) const {
    auto of_two_rows = [&](int i) {
      const uint32_t first = largest(square[i]), second = largest(square[i + 1]);
      return larger(__byte_perm(first, second, 0x5410), __byte_perm(first, second, 0x7632));
    };
    uint4 columns = square[0];
#pragma unroll
    for (int i = 1; i < kSide; ++i) {
      columns = {larger(columns.x, square[i].x), larger(columns.y, square[i].y),
                 larger(columns.z, square[i].z), larger(columns.w, square[i].w)};
    }
    shared_.maxima[0][across()][down()] = {of_two_rows(0), of_two_rows(2), of_two_rows(4),
                                           of_two_rows(6)};
    shared_.maxima[1][down()][across()] = columns;
    // Magnitudes are ordered as their bits are, with NaN last.
    const uint32_t pair = largest(columns);
    shared_.per_warp[threadIdx.x / 32] =
        __reduce_max_sync(kWholeWarp, max(pair << 16, pair & 0xFFFF0000));
  }

  // Those of the thread's line. It leaves what rounding needs in shared memory.
  __device__ __forceinline__ LineScales choose_scales(const Quantization& q, int axis) const {
    const int line = threadIdx.x % kStagedSize;
    float blocks[kBlocks], run = 0;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      uint32_t bits = 0;
#pragma unroll
      for (int i = 0; i < kMxBlock / kSide; ++i) {
        const uint4* squares = shared_.maxima[axis][block * kMxBlock / kSide + i];
        bits = max(bits, uint32_t(reinterpret_cast<const uint16_t*>(squares)[line]));
      }
      run = max_or_nan(run, blocks[block] = from_bits(bits << 16));
    }
    const float tile = from_bits(
        __reduce_max_sync(kWholeWarp, shared_.per_warp[threadIdx.x % (kStagedThreads / 32)]));
    const bool is_square = q.format.block_rows > 1 || q.sharing == Sharing::kTiles;
    const float amax = is_square ? tile : run;

    if (!is_mx(q)) {
      const float scale = amax == 0 ? 1 : amax / Divisor(traits(Element::kE4M3).largest);
      shared_.lines[axis].divisors[line] = Divisor(scale);
      return {to_bits(scale), amax == 0 || is_moderate(amax)};
    }
    bool shares = q.sharing != Sharing::kNone && (run == 0 || run * kRunReach >= amax);
#pragma unroll
    for (float block : blocks) shares &= block == 0 || block * kBlockReach >= amax;
    uint32_t bytes = 0;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const int byte = mx_scale(Element::kE4M3, shares ? amax : blocks[block], q.floor_scales);
      shared_.lines[axis].factors[block][line] = power_of_two(127 - byte);
      bytes |= byte << 8 * block;
    }
    return {bytes, amax < kLargestShared && (shares || !is_square)};
  }

  __device__ __forceinline__ void store_scales(const Quantization& q, int axis,
                                               uint32_t stored) const {
    const StagedPlace place = axis ? tile_.padded.transposed_if<true>() : tile_.place;
    const int line = threadIdx.x % kStagedSize, row = place.first_row + line;
    const bool square = q.format.block_rows > 1;
    if (row >= (axis ? tile_.input.columns : tile_.input.rows) || (square && line != 0)) return;
    const int64_t first =
        (int64_t(place.batch) * q.scale_rows + (square ? row / kStagedSize : row)) *
        q.scale_columns;
    if (!is_mx(q) || is_aligned(q.scales, q.scale_columns, 4)) {
      static_cast<uint32_t*>(
          q.scales)[(is_mx(q) ? first / 4 : first) + place.first_k / kStagedSize] = stored;
      return;
    }
    const int column = place.first_k / kMxBlock;
    store_bytes(static_cast<uint8_t*>(q.scales) + first + column, {{stored}},
                min(kBlocks, q.scale_columns - column));
  }

  // Calls `store(i, codes)` for each of the square's lines along an axis.
  template <int kAxis, class Store>
  __device__ __forceinline__ void round_lines(const Quantization& q, const Square& square,
                                              Store store) const {
    const auto& lines = shared_.lines[kAxis];
    const int first = (kAxis ? across() : down()) * kSide,
              block = (kAxis ? down() : across()) * kSide / kMxBlock;
    auto round = [&](auto scaled) {
#pragma unroll
      for (int pair = 0; pair < kSide; pair += 2) {
        float values[kChunk];
#pragma unroll
        for (int i = 0; i < kChunk; ++i) {
          const int line = pair + i / kSide;
          float row[kSide];
          unpack_vector<bfloat16>(square[kAxis ? i % kSide : line], row);
          values[i] = scaled(row[kAxis ? line : i % kSide], first + line);
        }
        const Chunk codes = encode_chunk<Element::kE4M3>(values);
        store(pair, uint2{codes.words[0], codes.words[1]});
        store(pair + 1, uint2{codes.words[2], codes.words[3]});
      }
    };
    if (is_mx(q)) {
      round([&](float value, int line) { return value * lines.factors[block][line]; });
    } else {
      round([&](float value, int line) { return value / lines.divisors[line]; });
    }
  }

  __device__ __forceinline__ void round_rows(const Quantization& q, const Square& square) const {
    const StagedPlace& place = tile_.place;
    const int row = place.first_row + down() * kSide, k = place.first_k + across() * kSide;
    const int rows = k < q.row_bytes ? tile_.input.rows - row : 0;
    uint8_t* data = q.data + (int64_t(place.batch) * tile_.input.rows + row) * q.row_bytes + k;
    round_lines<0>(q, square, [&](int i, uint2 codes) {
      if (i < rows) *reinterpret_cast<uint2*>(data + i * q.row_bytes) = codes;
    });
  }

  // The columns' codes pass through shared memory, so that they are stored in whole lines.
  __device__ __forceinline__ uint4& column_chunk(int column, int chunk) const {
    return shared_.columns[column][chunk ^ column / kSide % 8];
  }

  __device__ __forceinline__ void round_columns(const Quantization& q, const Square& square) const {
    auto* first =
        reinterpret_cast<uint2*>(&column_chunk(across() * kSide, down() / 2)) + down() % 2;
    round_lines<1>(q, square, [&](int i, uint2 codes) { first[i * kSquaresPerLine] = codes; });
  }

  __device__ __forceinline__ void store_columns(const Quantization& q) const {
    __syncthreads();
    const StagedPlace place = tile_.padded.transposed_if<true>();
    const int rows = place.k() < q.row_bytes ? tile_.input.columns : 0;
    uint8_t* data = q.data +
                    (int64_t(place.batch) * tile_.input.columns + place.row(0)) * q.row_bytes +
                    place.k();
#pragma unroll
    for (int i = 0; i < kChunksPerThread; ++i, data += 4 * q.row_bytes) {
      if (place.row(i) < rows)
        *reinterpret_cast<uint4*>(data) = column_chunk(place.local_row(i), place.chunk());
    }
  }

  __device__ __forceinline__ void quantize_staged(const BothAxes& both,
                                                  const Square& square) const {
    QuantizeStorage<bfloat16>& staged = shared_.staged;
#pragma unroll
    for (int i = 0; i < kSide; ++i) staged.tile.vector(down() * kSide + i, across()) = square[i];
    __syncthreads();
    tile_.for_each_axis<false>(
        both, staged.tile,
        [&](const Quantization& q, const StagedPlace& place, Owner owner, auto read) {
          float* per_warp = staged.per_warp[q.transposed];
          if (is_mx(q)) {
            quantize_chunks<FormatTag<kMxfp8>, false>(q, place, owner.rows, read, per_warp, 1);
          } else {
            quantize_chunks<FormatTag<kFp8Runs>, false>(q, place, owner.rows, read, per_warp, 1);
          }
        });
  }

  const BothAxesTile& tile_;
  Storage& shared_;
};

}  // namespace jaxmma
