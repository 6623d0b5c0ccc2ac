// The kernels for any processor.
#include "cpu/target.h"
//
#include "cpu/vectors/portable.h"
//
#include "cpu/kernels/all.h"

const jaxmma::cpu::Kernels jaxmma::cpu::kPortable = kCompiled;
