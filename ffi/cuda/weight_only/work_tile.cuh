// A CTA's share of a weight-only product.
#pragma once

#include "cuda/weight_only/digest.h"

namespace jaxmma {

struct WorkTile {
  int matrix;  // Of the output, which has one for each split and batch.
  int batch;   // Of the activations.
  int group;   // The weights' matrix.
  uint32_t row_block;
  uint32_t token_block;  // Counted through the batch.
  uint32_t first_token;
  int end_token;  // Of the matrix or the group. It is zero in a spare CTA.
  int first_k_block;
  int end_k_block;

  // CTAs are numbered by [split, batch, block of rows, block of tokens], so that those that read
  // the same weights run together.
  __device__ __forceinline__ static WorkTile dense(const WeightProduct& product,
                                                   const TokensDigest& tokens, uint32_t row_blocks,
                                                   uint32_t token_blocks, uint32_t width) {
    const uint32_t k_blocks = ceil_div(tokens.k, kBlockK);
    if (__builtin_expect(gridDim.x == row_blocks, true))
      return {0, 0, 0, blockIdx.x, 0, 0, tokens.rows, 0, int(k_blocks)};
    uint32_t rest = blockIdx.x;
    const uint32_t token_block = split_off(rest, token_blocks),
                   row_block = split_off(rest, row_blocks);
    const int matrix = rest, batch = split_off(rest, product.batch);
    const int first_k_block = rest == 0 ? 0 : rest * k_blocks / product.splits;
    const int end_k_block =
        int(rest) + 1 == product.splits ? k_blocks : (rest + 1) * k_blocks / product.splits;
    return {matrix,
            batch,
            batch,
            row_block,
            batch * token_blocks + token_block,
            token_block * width,
            product.activations.rows,
            first_k_block,
            end_k_block};
  }

  // CTAs are numbered by [M tile, block of rows].
  template <class Find>
  __device__ __forceinline__ static WorkTile grouped(const WeightProduct& product,
                                                     uint32_t row_blocks, Find find_m_tile,
                                                     uint32_t index) {
    const uint32_t row_block = split_off(index, row_blocks);
    const MTile m_tile = find_m_tile(index);
    return {0,
            0,
            m_tile.group,
            row_block,
            index,
            m_tile.row,
            int(m_tile.first + m_tile.size),
            0,
            int(ceil_div(product.k, kBlockK))};
  }

 private:
  // Divides, and returns the remainder. These kernels are short enough for divisions to show.
  __device__ static uint32_t split_off(uint32_t& number, uint32_t divisor) {
    const uint32_t before = number;
    if (divisor != 1) number = number < divisor ? 0 : number / divisor;
    return before - number * divisor;
  }
};

}  // namespace jaxmma
