// The launchers that the sm_100 handlers call. All but CUTLASS's GEMMs also run on Hopper.
#pragma once

#include "cuda/sm100/gemm_list.h"

namespace jaxmma::sm100 {

// Fills an operand's workspace for one piece of K. `groups`, if any, divide its rows.
cudaError_t launch_prepare(Kind kind, const Operand& operand, int batch, const Groups& groups,
                           Piece piece, Workspace workspace, cudaStream_t stream);

cudaError_t launch_fill_list(const GemmList& list, const Groups& groups, Piece piece,
                             cudaStream_t stream);

// For each Kind that `has_tiled_scales`.
template <Kind kKind>
cudaError_t launch_gemm(const Gemm& gemm, cudaStream_t stream);

// For every Kind but kMxfp4.
template <Kind kKind>
cudaError_t launch_grouped_gemm(const GemmList& list, cudaStream_t stream);

// What those two compute, slowly and without tensor cores. For tests.
cudaError_t launch_model(const Gemm& gemm, cudaStream_t stream);
cudaError_t launch_grouped_model(const GemmList& list, cudaStream_t stream);

// Computes again each row and column of an NVFP4 product that has a negative block scale.
cudaError_t launch_mend_signs(const Product& product, const Groups& groups, cudaStream_t stream);

}  // namespace jaxmma::sm100
