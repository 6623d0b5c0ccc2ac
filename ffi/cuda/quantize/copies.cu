// Quantizes the rows of a mixture of experts along both axes, as it gathers them from their tokens.
#include "cuda/common/copies.cuh"
#include "cuda/quantize/square_tile.cuh"

namespace jaxmma {
namespace {

static_assert(CopiedTile::kThreads == kStagedThreads && CopiedTile::kRows == kStagedSize &&
              CopiedTile::kRowsPerThread == SquareTile::kSide);

struct Arguments {
  BothAxes both;
  Copies copies;
  Groups groups;
  int band;
};

__global__ void __launch_bounds__(kStagedThreads, 4)
    quantize_copies_kernel(const __grid_constant__ Arguments arguments) {
  const auto& [both, copies, groups, band] = arguments;
  const uint32_t across = ceil_div(copies.vectors, CopiedTile::kVectors);
  const BothAxesTile tile(both.input, groups, CopiedTile::number(groups.capacity, across, band));
  SquareTile::Square square;
  CopiedTile::load(copies, tile.place.first_row, tile.input.rows,
                   tile.place.first_k / SquareTile::kSide, square);
  SquareTile(tile, shared_storage<SquareTile::Storage>()).quantize(both, square);
}

}  // namespace

cudaError_t launch_quantize_copies(const BothAxes& both, const Copies& copies, const Groups& groups,
                                   cudaStream_t stream) {
  if (!SquareTile::serves(both)) return invalid_format();
  const Grid grid{BothAxesTile::count(both.input, groups), kStagedThreads,
                  sizeof(SquareTile::Storage)};
  return launch<quantize_copies_kernel>(
      grid, stream, Arguments{both, copies, groups, copies.band(CopiedTile::kVectors)});
}

}  // namespace jaxmma
