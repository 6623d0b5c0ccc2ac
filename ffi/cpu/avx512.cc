// The kernels for x86 processors with AVX-512.
#ifdef __x86_64__
#ifndef __clang__  // GCC 12 warns of the lanes that its own intrinsics leave undefined.
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include "cpu/target.h"

JAXMMA_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512vl")
#include "cpu/vectors/avx512.h"
//
#include "cpu/kernels/all.h"
JAXMMA_END_TARGET

const jaxmma::cpu::Kernels jaxmma::cpu::kAvx512 = kCompiled;
#endif
