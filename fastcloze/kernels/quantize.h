/* Quantize the rows of a layer's input, a block at a time, so that each is read from memory once. */
#pragma once

#include "linear.h"
#include "scales.h"

enum { PREFETCH_FLOATS = 768 }; /* How far ahead x is fetched. It may point past the end. */

/* Compute (x - mean) * gain for a vector of channels from k on, with zeros beyond the row. */
INLINE Floats smooth(const Matrix *m, const float *row, int64_t k) {
    Floats x = k < m->n_inputs ? load_first(row + k, m->n_inputs - k) : splat(0);
    __builtin_prefetch(row + k + PREFETCH_FLOATS);
    return (x - load(input_mean(m) + k)) * load(input_gain(m) + k);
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

/* Smooth and rotate some vectors of a row, from channel `first` on. Give the largest magnitude. */
INLINE Floats prepare(const Matrix *m, const float *row, int64_t first, int64_t n_vectors,
                      int64_t rotation_size, Floats *restrict x) {
    Floats magnitude = {0};
    for (int64_t v = 0; v < n_vectors; v += PADDING / LANES) {
        Floats some[PADDING / LANES];
        UNROLLED for (int i = 0; i < PADDING / LANES; i++) {
            some[i] = smooth(m, row, first + (v + i) * LANES);
        }
        rotate(some, rotation_size);
        UNROLLED for (int i = 0; i < PADDING / LANES; i++) {
            x[v + i] = some[i];
            magnitude = larger_magnitude(magnitude, some[i]);
        }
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
    UNROLLED for (int distance = 2; distance < LANES; distance *= 2) {
        sums += (Words)exchange((Floats)sums, distance);
    }
    return sums[0];
}

/* Each step is taken for all of the block's parts, so that no part waits for its own reductions. */
static void quantize_int16(const Matrix *m, const float *row, int64_t block, InputBlock *to) {
    Floats x[2 * BLOCK_WORDS / LANES], magnitudes[MAX_PARTS], factors[MAX_PARTS];
    int64_t n_vectors = 2 * words_in_block(m, block) / LANES, step = 2 * m->part_words / LANES;
    for (int64_t v = 0, part = 0; v < n_vectors; v += step, part++) {
        magnitudes[part] = prepare(m, row, 2 * BLOCK_WORDS * block + v * LANES,
                                   least(step, n_vectors - v), INT16_ROTATION, x + v);
    }
    for (int64_t v = 0, part = 0; v < n_vectors; part++) {
        Floats factor = factor_for_magnitude(magnitudes[part], MAX_INPUT), squares[2] = {{0}};
        for (int64_t end = least(v + step, n_vectors); v < end; v += 2) {
            UNROLLED for (int i = 0; i < 2; i++) { /* Two sums need not wait for each other. */
                Floats scaled = x[v + i] * factor;
                squares[i] = multiply_add(scaled, scaled, squares[i]);
            }
        }
        factors[part] = factor_for_norm(factor, sum_of_lanes(squares[0] + squares[1]));
    }
    for (int64_t v = 0, part = 0; v < n_vectors; part++) {
        for (int64_t end = least(v + step, n_vectors); v < end; v++)
            store_int16(to->words + v * LANES / 2, nearest(x[v] * factors[part]));
        to->scales[part] = scale_of(factors[part], magnitudes[part])[0];
    }
    for (int64_t v = 0, part = 0; WINOGRAD_ROWS > 0 && v < n_vectors; v += step, part++) {
        int64_t n_words = least(step, n_vectors - v) * LANES / 2;
        to->corrections[part] = -winograd_excess(to->words + v * LANES / 2, n_words);
    }
}

/* The scale is the smallest at which no value is clipped, on either side of the zero point. */
static void quantize_int8(const Matrix *m, const float *row, int64_t block, InputBlock *to) {
    Floats x[4 * BLOCK_WORDS / LANES], highest = {0}, lowest = {0};
    int64_t n_vectors = 4 * words_in_block(m, block) / LANES;
    Floats magnitude = prepare(m, row, 4 * BLOCK_WORDS * block, n_vectors, m->rotation_size, x);
    for (int64_t v = 0; v < n_vectors; v++) {
        highest = maximum(highest, x[v]);
        lowest = minimum(lowest, x[v]);
    }
    int32_t zero = (int32_t)m->zero_point;
    Floats needed = maximum(highest / (float)(255 - zero), lowest / (float)-zero);
    Floats factor = factor_for_magnitude(maximum_of_lanes(needed), 1);

    for (int64_t v = 0; v < n_vectors; v++)
        store_uint8(to->words + v * LANES / 4, (Ints)((Words)nearest(x[v] * factor) + (uint32_t)zero));
    to->scales[0] = scale_of(factor, magnitude)[0];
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
