/* Lay a matrix out in panels, and for int16 quantize it. Each lane is a column. */
#pragma once

#include "linear.h"
#include "multiply.h"
#include "scales.h"

/* Copy a block of LANES columns of fp32 weights, with zeros beyond the matrix. */
static void read_block(const Matrix *m, const Unpacked *source, int64_t first, int64_t n_channels,
                       int64_t column, Floats *block) {
    int64_t n_inside = least(n_channels, m->n_inputs - first), n_columns = m->n_outputs - column;
    memset(block, 0, (size_t)n_channels * sizeof *block);
    for (int64_t k = 0; k < n_inside && n_columns > 0; k++) {
        const float *row = (const float *)source->weights + (first + k) * source->input_stride +
                           column * source->output_stride;
        if (source->output_stride == 1) {
            block[k] = load_first(row, n_columns);
        } else {
            for (int lane = 0; lane < least(LANES, n_columns); lane++)
                block[k][lane] = row[lane * source->output_stride];
        }
        block[k] = (block[k] - source->weight_mean[first + k]) / source->input_gain[first + k];
    }
}

/* The counterpart of `rotate`. Both transforms together multiply a dot product by their size. */
static void rotate_weights(Floats *weights, int64_t n_channels) {
    for (int64_t apart = 1; apart < INT16_ROTATION; apart *= 2) {
        for (int64_t k = 0; k < n_channels; k++) {
            if (k & apart) continue;
            Floats difference = weights[k] - weights[k + apart];
            weights[k] += weights[k + apart];
            weights[k + apart] = difference;
        }
    }
}

static void pack_int16_part(const Floats *weights, int64_t n_words, uint32_t *to) {
    Floats magnitude = {0}, squares = {0};
    for (int64_t k = 0; k < 2 * n_words; k++) magnitude = larger_magnitude(magnitude, weights[k]);
    Floats factor = factor_for_magnitude(magnitude, MAX_WEIGHT);
    for (int64_t k = 0; k < 2 * n_words; k++) {
        Floats scaled = weights[k] * factor;
        squares = multiply_add(scaled, scaled, squares);
    }
    factor = factor_for_norm(factor, squares);

    uint32_t *words = to + 2 * PANEL_COLUMNS;
    for (int64_t w = 0; w < n_words; w++) {
        Words low = (Words)nearest(weights[2 * w] * factor);
        Words high = (Words)nearest(weights[2 * w + 1] * factor);
        store_words(words + w * PANEL_COLUMNS, (low & 0xffff) | high << 16);
    }
    Words excess = {0};
    for (int64_t w = 0; WINOGRAD_ROWS > 0 && w < n_words; w += 2) {
        const uint32_t *pair = words + w * PANEL_COLUMNS;
        excess = dot_int16(excess, load_words(pair), load_words(pair + PANEL_COLUMNS));
    }
    store_words(to, (Words)scale_of(factor, magnitude));
    store_words(to + PANEL_COLUMNS, -excess);
}

static void pack_int16(const Matrix *m, const Unpacked *source, int64_t block, int64_t column,
                       uint32_t *to) {
    Floats weights[2 * BLOCK_WORDS];
    int64_t n_words = words_in_block(m, block);
    read_block(m, source, 2 * BLOCK_WORDS * block, 2 * n_words, column, weights);
    rotate_weights(weights, 2 * n_words);
    for (int64_t w = 0; w < n_words; w += m->part_words) {
        pack_int16_part(weights + 2 * w, least(m->part_words, n_words - w),
                        to + panel_rows(m, w) * PANEL_COLUMNS);
    }
}

/* The weights are int8 already. A column's correction takes away the inputs' zero point. */
static void pack_int8(const Matrix *m, const Unpacked *source, int64_t block, int64_t column,
                      uint32_t *to) {
    int64_t first = 4 * BLOCK_WORDS * block, n_columns = least(LANES, m->n_outputs - column);
    Words excess = {0}, zero_points = splat_word(0x01010101u * (uint32_t)m->zero_point);
    for (int64_t w = 0; w < words_in_block(m, block); w++) {
        int8_t bytes[LANES][4] = {{0}};
        for (int64_t k = first + 4 * w; k < least(first + 4 * w + 4, m->n_inputs); k++) {
            const int8_t *row = (const int8_t *)source->weights + k * source->input_stride;
            for (int64_t lane = 0; lane < n_columns; lane++)
                bytes[lane][k % 4] = row[(column + lane) * source->output_stride];
        }
        uint32_t *words = memcpy(to + (2 + w) * PANEL_COLUMNS, bytes, sizeof bytes);
        excess = dot_int8(excess, zero_points, load_words(words));
    }
    Floats scales = n_columns > 0 ? load_first(source->weight_scales + column, n_columns) : splat(0);
    store_words(to, (Words)scales);
    store_words(to + PANEL_COLUMNS, -excess);
}

static void copy_padded(float *to, const float *from, int64_t count) {
    memset(to, 0, (size_t)round_up(count, PADDING) * sizeof *to);
    memcpy(to, from, (size_t)count * sizeof *to);
}

static void pack(Matrix *m, const Unpacked *source) {
    copy_padded(input_mean(m), source->input_mean, m->n_inputs);
    copy_padded(input_gain(m), source->input_gain, m->n_inputs);
    for (int64_t k = 0; m->bits == 16 && k < m->n_inputs; k++) input_gain(m)[k] /= INT16_ROTATION;
    copy_padded(bias(m), source->bias, m->n_outputs);
    for (int64_t block = 0; block < count_blocks(m); block++) {
        for (int64_t column = 0; column < padded_outputs(m); column += LANES) {
            int64_t within = column % PANEL_COLUMNS;
            uint32_t *to = panels(m) + panel_offset(m, block, column - within) + within;
            (m->bits == 16 ? pack_int16 : pack_int8)(m, source, block, column, to);
        }
    }
}
