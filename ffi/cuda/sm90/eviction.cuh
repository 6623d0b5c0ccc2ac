// How long L2 keeps a product's weights.
#pragma once

#include "cuda/ptx/tma.cuh"

namespace jaxmma::sm90 {

// With few tokens, all the tiles that read a weight run at one time. It should then not push out
// the activations or the kernels' own code, whose epilogues would have to wait for memory.
inline ptx::Eviction weights_eviction(int tokens, const Groups& groups) {
  constexpr int kFew = 1024;
  return !groups && tokens <= kFew ? ptx::Eviction::kFirst : ptx::Eviction::kNormal;
}

}  // namespace jaxmma::sm90
