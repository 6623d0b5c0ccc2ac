// Turns MXFP4 into e4m3, with a block's scale folded into its elements.
#pragma once

#include "cuda/ptx/mma.cuh"
#include "cuda/sm90/stream/problem.h"

namespace jaxmma::sm90::stream {

// The e4m3 codes of e2m1's eight magnitudes, times kFoldGain and some binades down.
struct FoldTable {
  uint32_t low, high;

  // Outside the window, they are all zero.
  __device__ __forceinline__ explicit FoldTable(uint32_t down)
      : low(down < kWindow ? 0x6C686000 - down * 0x08080800 : 0),
        high(down < kWindow ? 0x7C787470 - down * 0x08080808 : 0) {}

  __device__ __forceinline__ static FoldTable within_window(uint32_t down) {
    __builtin_assume(down < kWindow);
    return FoldTable(down);
  }

  // Eight elements, in nine instructions.
  __device__ __forceinline__ uint2 look_up(uint32_t word) const {
    const uint32_t magnitudes = word & 0x77777777, even = word * 16;
    return {ptx::prmt(low, high, magnitudes) | (ptx::prmt(even, word, 0x5140) & 0x80808080),
            ptx::prmt(low, high, ptx::high_half(magnitudes)) |
                (ptx::prmt(even, word, 0x7362) & 0x80808080)};
  }

  __device__ __forceinline__ uint4 look_up(uint32_t first, uint32_t second) const {
    const uint2 a = look_up(first), b = look_up(second);
    return {a.x, a.y, b.x, b.y};
  }
};

}  // namespace jaxmma::sm90::stream
