/* The kernels of one instruction set. The build compiles this file once for each, and names KERNELS. */
#include "kernels.h"

#include "attention.h"
#include "multiply.h"
#include "pack.h"
#include "quantize.h"
#include "softmax.h"

#define QUOTED(word) #word
#define NAME_OF(macro) QUOTED(macro)

const Kernels KERNELS = {NAME_OF(KERNELS), pack, quantize, multiply, attend, reduce};
