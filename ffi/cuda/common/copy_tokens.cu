// Gathers the rows of a mixture of experts from its tokens.
#include "cuda/common/copies.cuh"
#include "cuda/common/launch.cuh"

namespace jaxmma {
namespace {

__global__ void __launch_bounds__(CopiedTile::kThreads)
    copy_tokens_kernel(const Copies copies, uint4* out, int band) {
  const uint32_t across = ceil_div(copies.vectors, CopiedTile::kVectors);
  const uint32_t number =
      CopiedTile::number(ceil_div(copies.rows, CopiedTile::kRows), across, band);
  const uint32_t first_row = number / across * CopiedTile::kRows,
                 first_vector = number % across * CopiedTile::kVectors;
  grid_dependency_wait();
  uint4 rows[CopiedTile::kRowsPerThread];
  CopiedTile::load(copies, first_row, copies.rows, first_vector, rows);
  const uint32_t top = first_row + CopiedTile::own_row(),
                 vector = first_vector + CopiedTile::own_vector();
#pragma unroll
  for (int i = 0; i < CopiedTile::kRowsPerThread; ++i) {
    if (top + i < uint32_t(copies.rows) && vector < uint32_t(copies.vectors))
      __stcs(out + int64_t(top + i) * copies.vectors + vector, rows[i]);
  }
}

}  // namespace

cudaError_t launch_copy_tokens(const Copies& copies, uint4* out, cudaStream_t stream) {
  const int64_t tiles =
      ceil_div(copies.rows, CopiedTile::kRows) * ceil_div(copies.vectors, CopiedTile::kVectors);
  return launch<copy_tokens_kernel>({tiles, CopiedTile::kThreads}, stream, copies, out,
                                    copies.band(CopiedTile::kVectors));
}

}  // namespace jaxmma
