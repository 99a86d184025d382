/* What a GEMM's factors and its result are stored as. Given F32_OPERANDS and F32_RESULT. */
#include "compiler/codegen/device/types.cuh"

#if F32_OPERANDS
typedef float element;
#else
typedef f16 element;
#endif
#if F32_RESULT
typedef float result;
#else
typedef f16 result;
#endif
