// The launchers that the sm_100 handler calls. All but `launch_gemm` also run on Hopper.
#pragma once

#include "cuda/sm100/problem.h"

namespace jaxmma::sm100 {

// Fills an operand's workspace for one piece of K.
cudaError_t launch_prepare(Kind kind, const Operand& operand, int batch, Piece piece,
                           Workspace workspace, cudaStream_t stream);

template <Kind kKind>
cudaError_t launch_gemm(const Gemm& gemm, cudaStream_t stream);

// What `launch_gemm` computes, slowly and without tensor cores. For tests.
cudaError_t launch_model(const Gemm& gemm, cudaStream_t stream);

// Computes again each row and column of an NVFP4 product that has a negative block scale.
cudaError_t launch_mend_signs(const Product& product, cudaStream_t stream);

}  // namespace jaxmma::sm100
