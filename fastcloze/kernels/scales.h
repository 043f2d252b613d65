/* Choose the scale of a part of an input row, or of a weight column. */
#pragma once

#include "vectors.h"

/* Rounding 384 channels adds less than 10 to a norm, and 46,310 squared is less than 2^31. */
#define MAX_NORM 46300.0f
/* Winograd's form adds an input to a weight, and their sum must fit int16. */
#define MAX_INPUT 20000.0f
#define MAX_WEIGHT 12760.0f
/* int16 takes the Hadamard transform of each four channels, which leaves a dot product as it is.
 * A lone outlier's peak is halved by that, so that the limit on norms binds and not those above. */
#define INT16_ROTATION 4
/* A part that is quieter than this is scaled as if it were not, so that no factor is infinite. */
#define LEAST_MAGNITUDE 1e-30f

/* Give the factor that brings the largest magnitude to `limit`. */
INLINE Floats factor_for_magnitude(Floats magnitude, float limit) {
    return limit / maximum(splat(LEAST_MAGNITUDE), magnitude);
}

/* Lower a factor until it also limits the norm. `squares` is the squared norm at that factor. */
INLINE Floats factor_for_norm(Floats factor, Floats squares) {
    return factor * (MAX_NORM / maximum(splat(MAX_NORM), INTRINSIC(sqrt_ps)(squares)));
}

/* Give the scale that undoes a factor. It is NaN if the magnitude is NaN or infinite. */
INLINE Floats scale_of(Floats factor, Floats magnitude) { return 1 / factor + 0 * magnitude; }
