// The kernels for x86 processors with AVX2.
#ifdef __x86_64__
#include "cpu/target.h"

JAXMMA_BEGIN_TARGET("avx2,fma,f16c")
#include "cpu/vectors/avx2.h"
//
#include "cpu/kernels/all.h"
JAXMMA_END_TARGET

const jaxmma::cpu::Kernels jaxmma::cpu::kAvx2 = kCompiled;
#endif
