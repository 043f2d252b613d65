/* Elementary functions. Each activation is within 4e-6 of the true one, and keeps a NaN. */
#pragma once

#include "linear.h"
#include "vectors.h"

/* Evaluate a polynomial, whose constant term comes first. */
INLINE Floats polynomial(Floats x, const float *coefficients, int count) {
    Floats y = splat(coefficients[count - 1]);
    UNROLLED for (int i = count - 2; i >= 0; i--) y = multiply_add(y, x, splat(coefficients[i]));
    return y;
}

/* Compute e^x as 2^whole * 2^fraction. An x beyond fp32's exponents is clamped, and so is NaN. */
INLINE Floats exponential(Floats x) {
    static const float power_of_two[] = {1.00000007f,   0.693146948f,   0.2402212f,
                                         0.0555074319f, 0.00967555464f, 0.00132670694f};
    const float log2_e = 1.44269504f;
    x = minimum(maximum(x * log2_e, splat(-125)), splat(126));
    Ints whole = nearest(x);
    Floats of_fraction = polynomial(x - to_floats(whole), power_of_two, 6);
    return (Floats)((Words)of_fraction + ((Words)whole << 23));
}

INLINE Floats hyperbolic_tangent(Floats x) { return 1 - 2 / (1 + exponential(2 * x)); }

/* Compute x * sigmoid(x * P(x^2)), which is the form of SiLU and of both GELUs. */
INLINE Floats times_sigmoid(Floats x, const float *coefficients, int count) {
    return x / (1 + exponential(-x * polynomial(x * x, coefficients, count)));
}

INLINE Floats activate(Floats x, int64_t activation) {
    static const float silu[] = {1}, gelu_tanh[] = {1.59576912f, 0.0713548163f};
    /* A minimax fit to the logit of the normal distribution function. */
    static const float gelu[] = {1.59570405f, 0.0728786461f, -2.28671948e-4f, -6.38651911e-5f,
                                 2.34669688e-6f};
    switch (activation) {
    case RELU: return maximum(splat(0), x);
    case SILU: return times_sigmoid(x, silu, 1);
    case GELU: return times_sigmoid(x, gelu, 5);
    case GELU_TANH: return times_sigmoid(x, gelu_tanh, 2);
    default: return x;
    }
}
