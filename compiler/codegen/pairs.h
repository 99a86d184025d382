/* A step with 8-bit factors, as the 16-bit step that moves the same bytes: each element of its factors is two
 * neighbours along K. The tensor cores' fragments and descriptors count bytes too, so a kernel's tiling,
 * loads and estimate stay as they are, and only its instruction and its epilogue know the types. */
#ifndef COMPILER_CODEGEN_PAIRS_H
#define COMPILER_CODEGEN_PAIRS_H

#include "base/text.h"
#include "runtime/plan/plan.h"

/* Any other step is copied. False unless both factors have K innermost, in whole words of 16 bytes. The
 * paired step's result has 16 bits, whatever the true one's has. */
bool step_in_pairs(const struct plan_step *step, struct plan_step *paired);

/* E4M3, INT8, X_UNSIGNED and HAS_RESCALE. */
void define_factors(struct text *text, const struct contraction_factors *factors);

#endif
