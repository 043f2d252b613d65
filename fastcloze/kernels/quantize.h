/* Quantize the rows of a layer's input, a block at a time, so that each is read from memory once. */
#pragma once

#include "linear.h"
#include "multiply.h"
#include "scales.h"

enum { PREFETCH_FLOATS = 768 }; /* How far ahead x is fetched. It may point past the end. */

/* Compute (x - mean) * gain for a block, with zeros beyond the row. Give the largest magnitude. */
INLINE Floats smooth(const Matrix *m, const float *row, int64_t first, int64_t n_vectors,
                     Floats *block) {
    const float *mean = input_mean(m), *gain = input_gain(m);
    int64_t n_inputs = m->n_inputs;
    Floats magnitude = {0};
    for (int64_t v = 0, k = first; v < n_vectors; v++, k += LANES) {
        Floats x = k < n_inputs ? load_first(row + k, n_inputs - k) : splat(0);
        __builtin_prefetch(row + k + PREFETCH_FLOATS);
        block[v] = (x - load(mean + k)) * load(gain + k);
        magnitude = larger_magnitude(magnitude, block[v]);
    }
    return magnitude_of_lanes(magnitude);
}

/* Give the sum of the dot products of words 2k and 2k + 1, which Winograd's form counts in excess. */
INLINE uint32_t winograd_excess(const uint32_t *words, int64_t n_words) {
    Words sums = {0};
    for (int64_t w = 0; w < n_words; w += LANES) {
        Words some = load_words(words + w);
        sums = dot_int16(sums, some, (Words)exchange((Floats)some, 1));
    }
    uint32_t excess = 0;
    for (int lane = 0; lane < LANES; lane += 2) excess += sums[lane];
    return excess;
}

static void quantize_int16(const Matrix *m, const float *row, int64_t block, InputBlock *to) {
    Floats x[2 * BLOCK_WORDS / LANES], squares[2] = {{0}};
    int64_t n_words = words_in_block(m, block), n_vectors = 2 * n_words / LANES;
    Floats magnitude = smooth(m, row, 2 * BLOCK_WORDS * block, n_vectors, x);

    Floats factor = factor_for_magnitude(magnitude, MAX_INPUT);
    for (int64_t v = 0; v < n_vectors; v += 2) {
        UNROLLED for (int i = 0; i < 2; i++) { /* Two sums need not wait for each other. */
            Floats scaled = x[v + i] * factor;
            squares[i] = multiply_add(scaled, scaled, squares[i]);
        }
    }
    factor = factor_for_norm(factor, sum_of_lanes(squares[0] + squares[1]));

    for (int64_t v = 0; v < n_vectors; v++)
        store_int16(to->words + v * LANES / 2, nearest(x[v] * factor));
    to->scale = scale_of(factor, magnitude)[0];
    to->correction = USES_WINOGRAD ? -winograd_excess(to->words, n_words) : 0;
}

/* Apply the fast Walsh-Hadamard transform to each run of `size` among PADDING channels. */
INLINE void rotate(Floats *x, int64_t size) {
    UNROLLED for (int distance = 1; distance < LANES; distance *= 2) {
        Floats signs = to_floats(((lane_numbers() & distance) != 0) | 1); /* True is -1. */
        UNROLLED for (int v = 0; v < PADDING / LANES; v++) {
            if (distance < size) x[v] = multiply_add(x[v], signs, exchange(x[v], distance));
        }
    }
    UNROLLED for (int apart = 1; apart < PADDING / LANES; apart *= 2) {
        UNROLLED for (int v = 0; v < PADDING / LANES; v++) {
            if (apart * LANES >= size || v & apart) continue;
            Floats difference = x[v] - x[v + apart];
            x[v] += x[v + apart];
            x[v + apart] = difference;
        }
    }
}

/* The scale is the smallest at which no value is clipped, on either side of the zero point. */
static void quantize_int8(const Matrix *m, const float *row, int64_t block, InputBlock *to) {
    Floats x[4 * BLOCK_WORDS / LANES], highest = {0}, lowest = {0};
    int64_t n_vectors = 4 * words_in_block(m, block) / LANES, size = m->rotation_size;
    Floats magnitude = smooth(m, row, 4 * BLOCK_WORDS * block, n_vectors, x);

    for (int64_t v = 0; v < n_vectors; v += PADDING / LANES) {
        rotate(x + v, size);
        UNROLLED for (int i = 0; i < PADDING / LANES; i++) {
            highest = maximum(highest, x[v + i]);
            lowest = minimum(lowest, x[v + i]);
        }
    }
    int32_t zero = (int32_t)m->zero_point;
    Floats needed = maximum(highest / (float)(255 - zero), lowest / (float)-zero);
    Floats factor = factor_for_magnitude(maximum_of_lanes(needed), 1);

    for (int64_t v = 0; v < n_vectors; v++)
        store_uint8(to->words + v * LANES / 4, (Ints)((Words)nearest(x[v] * factor) + (uint32_t)zero));
    /* The transform adds up `size` values, which can overflow although each of them is finite. */
    to->scale = scale_of(factor, magnitude * (float)size)[0];
    to->correction = 0;
}

static void quantize(void *linear, size_t task) {
    const Linear *l = linear;
    const Matrix *m = l->matrix;
    int64_t first = (int64_t)task * QUANTIZE_ROWS, n_blocks = count_blocks(m);
    for (int64_t row = first; row < least(first + QUANTIZE_ROWS, padded_rows(l)); row++) {
        for (int64_t block = 0; block < n_blocks; block++) {
            InputBlock *to = l->quantized + block * padded_rows(l) + row;
            if (row >= l->n_rows) memset(to, 0, sizeof *to);
            else if (m->bits == 16) quantize_int16(m, l->x + row * m->n_inputs, block, to);
            else quantize_int8(m, l->x + row * m->n_inputs, block, to);
        }
    }
}
