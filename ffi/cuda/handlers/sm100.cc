// The handlers for sm_100 and sm_103. A build for Hopper has them too, around a model of the GEMMs.
#include "cuda/handlers/product_call.h"

#if !defined(JAXMMA_HAS_SM100) && !defined(JAXMMA_HAS_SM90A)
jaxmma::HandlerList jaxmma::sm100_handlers() { return {}; }
#else

#include "cuda/sm100/launchers.h"

namespace jaxmma::sm100 {
namespace {

struct Model {
  static constexpr auto multiply = launch_model;
  static constexpr auto multiply_groups = launch_grouped_model;
};

template <class Gemms>
cudaError_t prepare_and_multiply(const Problem& problem, cudaStream_t stream) {
  const auto& [product, groups, kind, lhs, rhs, partial, list_workspace] = problem;
  if ((!lhs.data && !is_aligned(product.lhs.data)) ||
      (!rhs.data && !is_aligned(product.rhs.data))) {
    return sm80::launch_dequant_gemm(product, stream, groups);
  }
  for (int64_t start = 0; start < product.k; start += longest_piece(kind)) {
    const Piece piece = piece_at(problem, start);
    JAXMMA_TRY(launch_prepare(kind, product.lhs, lhs_matrices(product.out, groups),
                              divides_rows(groups) ? groups : Groups{}, piece, lhs, stream));
    JAXMMA_TRY(launch_prepare(kind, product.rhs, rhs_matrices(product.out, groups), {}, piece, rhs,
                              stream));
    const Gemm gemm = gemm_for(problem, piece);
    if (is_listed(problem)) {
      const GemmList list{gemm, count_groups(product, groups), list_workspace};
      JAXMMA_TRY(launch_fill_list(list, groups, piece, stream));
      JAXMMA_TRY(Gemms::multiply_groups(list, stream));
    } else {
      JAXMMA_TRY(Gemms::multiply(gemm, stream));
    }
  }
  return kind == Kind::kNvfp4 ? launch_mend_signs(product, groups, stream) : cudaSuccess;
}

Workspace read_workspace(Reader& reader, const Problem& problem, const Operand& operand, int batch,
                         ScaleTiles tiles, Buffer data, Buffer scales) {
  const Kind kind = problem.kind;
  Workspace workspace{};
  if (!is_read_in_place(kind, operand)) {
    const int row_bytes = padded_row_bytes(kind, piece_at(problem, 0).k);
    workspace.data =
        reader.array<uint8_t>("workspace", data, ffi::U8, {batch, operand.rows, row_bytes});
  }
  if (has_tiled_scales(kind)) {
    workspace.scales = reader.array<uint8_t>("workspace", scales, ffi::U8,
                                             {batch, tiles.down, tiles.across, ScaleTiles::kBytes});
  }
  reader.require(is_aligned(workspace.data) && is_aligned(workspace.scales), "workspace",
                 "is not aligned");
  return workspace;
}

template <class Gemms>
ffi::Error multiply(const ProductCall& call, Result lhs_data, Result lhs_scales, Result rhs_data,
                    Result rhs_scales, Result partial, Result list) {
  Reader reader;
  const auto& [stream, product, groups] = call;
  const std::optional<Kind> kind = kind_of(product, groups);
  reader.require(kind.has_value(), "the operands", "must both be MX, NVFP4, block FP8 or bfloat16");
  reader.require(!groups || groups.height == ScaleTiles::kRows, "an M tile", "must have 128 rows");
  if (!reader.ok()) return reader.error();
  Problem problem{product, groups, *kind, {}, {}, nullptr, nullptr};
  if (!reader.require(fits_the_gemm(problem), "the product", "is too large")) return reader.error();

  const Matrices& out = product.out;
  problem.lhs = read_workspace(reader, problem, product.lhs, lhs_matrices(out, groups),
                               lhs_scale_tiles(problem), *lhs_data, *lhs_scales);
  problem.rhs = read_workspace(reader, problem, product.rhs, rhs_matrices(out, groups),
                               rhs_scale_tiles(problem), *rhs_data, *rhs_scales);
  if (const int matrices = partial_matrices(problem)) {
    problem.partial = reader.array<float>("workspace", *partial, ffi::F32,
                                          {matrices, out.rows, partial_columns(out.columns)});
  }
  if (is_listed(problem)) {
    problem.list = reader.array<uint8_t>("workspace", *list, ffi::U8,
                                         {GemmList::bytes(count_groups(product, groups))});
  }
  reader.require(is_aligned(problem.partial) && is_aligned(problem.list, 0, GemmList::kAlignment),
                 "workspace", "is not aligned");
  return reader.ok() ? to_error(prepare_and_multiply<Gemms>(problem, stream)) : reader.error();
}

template <int kCount = 6, class Binding>
auto with_workspace(Binding&& binding) {
  if constexpr (kCount == 1) {
    return std::move(binding).template Ret<Buffer>();
  } else {
    return with_workspace<kCount - 1>(std::move(binding).template Ret<Buffer>());
  }
}

#ifdef JAXMMA_HAS_SM100
struct Cutlass {
  static cudaError_t multiply(const Gemm& gemm, cudaStream_t stream) {
    if (gemm.kind == Kind::kMxfp8) return launch_gemm<Kind::kMxfp8>(gemm, stream);
    if (gemm.kind == Kind::kMxfp4) return launch_gemm<Kind::kMxfp4>(gemm, stream);
    if (gemm.kind == Kind::kNvfp4) return launch_gemm<Kind::kNvfp4>(gemm, stream);
    return cudaErrorInvalidValue;
  }

  static cudaError_t multiply_groups(const GemmList& list, cudaStream_t stream) {
    const Kind kind = list.whole.kind;
    if (kind == Kind::kMxfp8) return launch_grouped_gemm<Kind::kMxfp8>(list, stream);
    if (kind == Kind::kNvfp4) return launch_grouped_gemm<Kind::kNvfp4>(list, stream);
    if (kind == Kind::kBlockFp8) return launch_grouped_gemm<Kind::kBlockFp8>(list, stream);
    if (kind == Kind::kRowBlockFp8) return launch_grouped_gemm<Kind::kRowBlockFp8>(list, stream);
    if (kind == Kind::kBfloat16) return launch_grouped_gemm<Kind::kBfloat16>(list, stream);
    return cudaErrorInvalidValue;
  }
};

JAXMMA_HANDLER(kDense, Dense<multiply<Cutlass> >{}, with_workspace(bind_product()));
JAXMMA_HANDLER(kGrouped, Grouped<multiply<Cutlass> >{}, with_workspace(bind_grouped()));
#endif
JAXMMA_HANDLER(kDenseModel, Dense<multiply<Model> >{}, with_workspace(bind_product()));
JAXMMA_HANDLER(kGroupedModel, Grouped<multiply<Model> >{}, with_workspace(bind_grouped()));

}  // namespace
}  // namespace jaxmma::sm100

jaxmma::HandlerList jaxmma::sm100_handlers() {
  return {
#ifdef JAXMMA_HAS_SM100
      {"jaxmma_sm100_block_scaled", sm100::kDense},
      {"jaxmma_sm100_block_scaled_grouped", sm100::kGrouped},
      {"jaxmma_sm100_fp8", sm100::kDense},
      {"jaxmma_sm100_fp8_grouped", sm100::kGrouped},
      {"jaxmma_sm100_bf16", sm100::kDense},
      {"jaxmma_sm100_bf16_grouped", sm100::kGrouped},
#endif
      {"jaxmma_sm100_model", sm100::kDenseModel},
      {"jaxmma_sm100_model_grouped", sm100::kGroupedModel}};
}

#endif
