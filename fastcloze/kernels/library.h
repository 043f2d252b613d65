/* What the library offers to Python and to its own operators. */
#pragma once

#include "kernels.h"

#define EXPORTED __attribute__((visibility("default")))

/* The code that this process runs. It is NULL if the CPU runs none of it. */
extern const Kernels *kernels;

EXPORTED const char *fastcloze_instruction_set(void);
EXPORTED int64_t fastcloze_matrix_bytes(const Matrix *matrix);
EXPORTED void fastcloze_pack(Matrix *matrix, const Unpacked *source);
