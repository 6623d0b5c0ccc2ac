// The pre-pass's work on the activations: it reads them, rotates and quantizes them if that is
// pending, and writes them as the main kernel's tiles. A thread takes a chunk of 16, and eight take
// a K block.
#pragma once

#include "cuda/common/transpose_words.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/quantize/block_scales.cuh"
#include "cuda/quantize/hadamard.cuh"
#include "cuda/sm90/stream/problem.h"
#include "cuda/weight_only/fragments.cuh"

namespace jaxmma::sm90::stream {

constexpr int kChunksPerBlock = kBlockK / kChunk;

// What is known of the activations at compile time. A call this short pays for every instruction
// that it fetches, so the usual cases have code of their own: whole, aligned chunks of e4m3 for
// the FP8 tensor cores, or of bfloat16 that stays as it is or is quantized for them.
struct AnyTokens {
  static constexpr bool kUsual = false;
};
template <int kFormatNumber, Element kSourceElement = Element::kBfloat16>
struct UsualTokens {
  static constexpr Element kElement = kSourceElement;
  static constexpr bool kUsual = true;
  static constexpr int kFormat = kFormatNumber;
};
constexpr int kNoFormat = kUnknownFormat;

// A token of the activations, and its place in the tiles. K is filled up with zeros.
template <class Known>
class Token {
 public:
  // `slot` counts the places in all the tiles.
  __device__ __forceinline__ Token(const Problem& problem, uint32_t slot)
      : problem_(problem), block_(slot / problem.tiling.width) {
    local_ = slot - block_ * problem.tiling.width;
    if (problem.groups) {
      const MTile m_tile = problem.groups.m_tiles[block_];
      batch_ = 0, index_ = m_tile.row + local_, is_spare_ = m_tile.size == 0;
      exists_ = index_ < m_tile.first + m_tile.size;
    } else {
      batch_ = problem.product.batch == 1 ? 0 : block_ / problem.counts.token_blocks;
      index_ = slot - batch_ * problem.counts.token_blocks * problem.tiling.width;
      exists_ = index_ < uint32_t(activations().rows), is_spare_ = false;
    }
  }

  // Whether no tile reads it.
  __device__ bool is_spare() const { return is_spare_; }

  // The warp takes 32 chunks from `first`, and again after every `stride`.
  __device__ __forceinline__ void arrange(uint32_t first, uint32_t stride) const {
    const uint32_t chunks = problem_.counts.k_blocks * kChunksPerBlock;
    if (!exists_) return leave_empty(first, stride);
    if (stride < chunks) prefetch(first, stride);
    const float largest = quantizes() && !Known::kUsual ? largest_in_row_or_tensor() : 0;
#pragma unroll 1
    for (; first < chunks; first += stride) {
      const uint32_t chunk = first + threadIdx.x % 32;
      if (!quantizes() && !is_narrow(element())) {
        float values[kChunk];
        read_rotated(chunk, values);
        write_bf16(chunk, values);
      } else {
        write(chunk, quantizes() ? quantize(chunk, largest) : read_narrow(chunk));
      }
    }
  }

 private:
  struct Scaled {
    Chunk codes;
    float scale;
  };

  __device__ bool quantizes() const {
    if constexpr (Known::kUsual) return Known::kFormat != kNoFormat;
    return problem_.quantizes();
  }

  __device__ Element element() const {
    if constexpr (Known::kUsual) return Known::kElement;
    return activations().encoding.element;
  }

  // No sum of an absent token is stored, so its elements may be anything. It only must not be wide.
  __device__ __forceinline__ void leave_empty(uint32_t first, uint32_t stride) const {
    if (!problem_.tiling.fp8) return;
#pragma unroll 1
    for (uint32_t block = first + threadIdx.x % 32; block < problem_.counts.k_blocks;
         block += stride)
      problem_.workspace.token_scales[record(block * kChunksPerBlock) * problem_.tiling.width +
                                      scale_slot(local_)] = 0;
  }

  __device__ bool is_mx() const {
    if constexpr (Known::kUsual) {
      if constexpr (Known::kFormat != kNoFormat)
        return FormatTag<Known::kFormat>::kScale == ScaleType::kE8M0;
    }
    return problem_.has_mx_tokens();
  }

  // A lane for each 128 bytes of the warp's next three turns.
  __device__ __forceinline__ void prefetch(uint32_t first, uint32_t stride) const {
    const uint32_t lane = threadIdx.x % 32, chunk = first + lane / 8 * stride + lane % 8 * 4;
    if (Known::kUsual && lane >= 8 && inside(chunk) > 0)
      ptx::prefetch_l2(activations().row(batch_, index_) + chunk * 2 * traits(element()).bits);
  }

  __device__ const Operand& activations() const { return problem_.product.activations; }

  __device__ const Encoding& format() const {
    return problem_.quantizes() ? problem_.pending.format : activations().encoding;
  }

  // How many of a chunk's elements lie inside the activations.
  __device__ int inside(uint32_t chunk) const {
    return min(problem_.product.k - int(chunk) * kChunk, kChunk);
  }

  __device__ __forceinline__ void read_plain(uint32_t chunk, float* values) const {
    const int count = inside(chunk);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) values[i] = 0;
    if (count <= 0) return;
    with_wide_type(element(), [&](auto value) {
      using T = decltype(value);
      const T* source =
          reinterpret_cast<const T*>(activations().row(batch_, index_)) + chunk * kChunk;
      if (Known::kUsual || (count == kChunk && is_aligned(source))) {
#pragma unroll
        for (int i = 0; i < kChunk; i += kPerVector<T>)
          unpack_vector<T>(*reinterpret_cast<const uint4*>(source + i), values + i);
      } else {
#pragma unroll
        for (int i = 0; i < kChunk; ++i) {
          if (i < count) values[i] = float(source[i]);
        }
      }
    });
  }

  // Rounds to bfloat16, as XLA's rotation does.
  __device__ __forceinline__ void read_rotated(uint32_t chunk, float* values) const {
    read_plain(chunk, values);
    if (__builtin_expect(problem_.rotation == 0, true)) return;
    rotate(problem_.rotation, values);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) values[i] = float(bfloat16(values[i]));
  }

  __device__ __forceinline__ Scaled read_narrow(uint32_t chunk) const {
    const Operand& x = activations();
    const int count = inside(chunk), bits = traits(element()).bits;
    if (count <= 0) return {};
    const uint8_t* source = x.row(batch_, index_) + chunk * 2 * bits;
    Scaled result{};
    if (Known::kUsual || (count == kChunk && x.has_aligned_chunks())) {
      with_narrow_element(element(), [&](auto element) {
        result.codes = load_chunk<decltype(element)::value>(source);
      });
    } else {
      result.codes = load_bytes(source, ceil_div(count * bits, 8));
    }
    // Without block scales, the FP8 tensor cores' promotion applies the post-scale.
    if (!x.scales) {
      result.scale = problem_.tiling.fp8 ? x.post_scale_at(batch_, index_) : 1.0f;
    } else {
      const int64_t index =
          x.first_scale(batch_, index_) + chunk * kChunk / x.encoding.block_length;
      result.scale = decode_scale(x.encoding.scale, x.scale_bits(index));
    }
    return result;
  }

  // The magnitude behind a scale that spans more than a block. A first pass has found a tensor's.
  __device__ __forceinline__ float largest_in_row_or_tensor() const {
    if (problem_.pending.amax) return from_bits(problem_.pending.amax[batch_]);
    if (format().block_length != kWholeAxis) return 0;
    __shared__ float per_warp[kArrangeThreads / 32];
    float largest = 0;
#pragma unroll 1
    for (uint32_t chunk = threadIdx.x; inside(chunk) > 0; chunk += kArrangeThreads) {
      float values[kChunk];
      read_plain(chunk, values);
      largest = max_or_nan(largest, largest_magnitude(values));
    }
    return cta_maximum<kArrangeThreads>(largest, per_warp);
  }

  // Gives the same codes and scales as the quantizer.
  __device__ __forceinline__ Scaled quantize(uint32_t chunk, float widest) const {
    const Quantization& q = problem_.pending;
    float values[kChunk];
    read_rotated(chunk, values);
    const float own = largest_magnitude(values);
    Scaled result;
    auto quantize_as = [&](auto tag) {
      using Tag = decltype(tag);
      float largest = max_over_lanes<1, Tag::kBlockLength / kChunk>(own), tensor_scale = 1;
      if (!Known::kUsual && Tag::kMaySpanAxis && q.format.block_length == kWholeAxis)
        largest = widest;
      if constexpr (Tag::kHasTensorScale) {
        tensor_scale = nvfp4_tensor_scale(widest);
        if (index_ == 0 && chunk == 0) q.tensor_scale[batch_] = tensor_scale;
      }
      bool below_seven = false;
      const auto scale =
          apply_scale<Tag::kElement, Tag::kRule>(values, largest, tensor_scale, q, below_seven);
      result.codes = encode_chunk<Tag::kElement>(values, below_seven);
      if (!(largest < from_bits(kInfinityBits))) result.codes = {};
      if constexpr (Tag::kScale == ScaleType::kFloat32) {
        result.scale = scale;
      } else {
        result.scale = decode_scale(Tag::kScale, scale);
      }
    };
    if constexpr (!Known::kUsual) {
      with_format(q.tag, quantize_as);
    } else if constexpr (Known::kFormat != kNoFormat) {
      quantize_as(FormatTag<Known::kFormat>{});
    }
    return result;
  }

  __device__ __forceinline__ void write(uint32_t chunk, Scaled scaled) const {
    if (Known::kUsual || problem_.tiling.fp8) return write_fp8(chunk, scaled);
    float values[kChunk];
    with_narrow_element(format().element, [&](auto element) {
      decode_chunk<decltype(element)::value>(scaled.codes, scaled.scale, values);
    });
    write_bf16(chunk, values);
  }

  __device__ uint64_t record(uint32_t chunk) const {
    return uint64_t(block_) * problem_.counts.k_blocks + chunk / kChunksPerBlock;
  }

  __device__ bool is_written(uint32_t chunk) const {
    return chunk / kChunksPerBlock < problem_.counts.k_blocks;
  }

  // Each 16 bytes of a tile hold a word from each of the K block's four runs.
  __device__ __forceinline__ static uint4 across_runs(uint4 words) {
    return transpose_words<2>(words);
  }

  // A K block has two tiles, for the first and the second chunk of each run.
  __device__ __forceinline__ void write_bf16(uint32_t chunk, const float* values) const {
    uint4* tile =
        problem_.workspace.tokens + (2 * record(chunk) + chunk % 2) * problem_.tiling.width * 8;
#pragma unroll
    for (int first = 0; first < kChunk / 2; first += 4) {
      auto pair = [&](int i) {
        const float* low = values + first_of_pair(first + i);
        return pack_pair<bfloat16>(low[0], low[kPairDistance]);
      };
      const uint4 unit = across_runs({pair(0), pair(1), pair(2), pair(3)});
      if (is_written(chunk)) tile[ptx::swizzled(local_, first + chunk / 2 % kRunsPerBlock)] = unit;
    }
  }

  __device__ __forceinline__ void write_fp8(uint32_t chunk, Scaled scaled) const {
    const uint32_t width = problem_.tiling.width, run = chunk / 2 % kRunsPerBlock;
    const float gain = problem_.folds() ? 1 / kFoldGain : 1, own_scale = scaled.scale;
    const bool wide = is_mx() && !share_scale(scaled);
    const uint4 unit = across_runs(bit_cast<uint4>(scaled.codes));
    if (!is_written(chunk)) return;

    const Workspace& workspace = problem_.workspace;
    const uint64_t first = record(chunk) * width;
    workspace.tokens[first * 8 + ptx::swizzled(local_, chunk % 2 * 4 + run)] = unit;
    const int slot = scale_slot(local_);
    if (wide && chunk % 2 == 0)
      workspace.run_scales[first * kRunsPerBlock + run * width + slot] = own_scale * gain;
    // Adding zero turns minus zero into zero.
    if (chunk % kChunksPerBlock == 0)
      workspace.token_scales[first + slot] = wide ? from_bits(kWide) : scaled.scale * gain + 0.0f;
  }

  // Exact for powers of two, subnormal ones too.
  __device__ __forceinline__ static float power_ratio(float low, float high) {
    const float lift = high < 1 ? 0x1p32f : 0x1p-2f;
    return __fdividef(low * lift, high * lift);
  }

  // Puts a K block's MX blocks under the largest of their scales. Within kDeepestShift of it, that
  // rounds away about 2^-13 of a block's norm at most. If one lies deeper, it changes nothing and
  // returns false.
  __device__ __forceinline__ static bool share_scale(Scaled& scaled) {
    constexpr float kDeepestShift = 0x1p-8f;
    uint32_t* words = scaled.codes.words;
    const bool is_zero = ((words[0] | words[1] | words[2] | words[3]) & 0x7F7F7F7F) == 0;
    const float own = is_zero && !isnan(scaled.scale) ? 0 : scaled.scale;
    const float top = max_over_lanes<1, kChunksPerBlock>(own),
                ratio = is_zero ? 1 : power_ratio(own, top);
    const uint32_t deep = __ballot_sync(kWholeWarp, ratio < kDeepestShift);
    if (deep >> threadIdx.x % 32 / kChunksPerBlock * kChunksPerBlock & 0xFF) return false;
    const __half2 factor = __float2half2_rn(ratio);
    Chunk shifted{};
#pragma unroll
    for (int i = 0; i < kChunk / 2; ++i) {
      const __half2 pair = fp8_pair<Element::kE4M3>(scaled.codes, i) * factor;
      shifted.words[i / 2] |= uint32_t(__nv_cvt_halfraw2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3))
                              << i % 2 * 16;
    }
    scaled = {shifted, top};
    return true;
  }

  const Problem& problem_;
  uint32_t block_, local_;  // Its tile, counted through the batch, and its row there.
  uint32_t batch_, index_;
  bool exists_, is_spare_;
};

}  // namespace jaxmma::sm90::stream
