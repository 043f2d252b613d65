/* Multiply quantized rows by packed panels, a tile at a time, and finish the layer's output. */
#pragma once

#include "activations.h"
#include "linear.h"
#include "vectors.h"

/* Winograd's inner product (1968) trades one of two multiplications for two additions:
 *
 *     x0 w0 + x1 w1 = (x0 + w1) (x1 + w0) - x0 x1 - w0 w1
 *
 * The last two terms are the row's and the column's corrections. Sums may wrap on the way, because
 * all of it is exact modulo 2^32. So int16 may take either form for any row, with the same result.
 *
 * The build defines WINOGRAD_ROWS, which says how many of every three rows take this form. Without
 * VNNI all of them gain by it. With VNNI it pays only on a CPU that has more vector pipes than can
 * multiply, as AMD's do: a mix of the two forms keeps all of them busy.
 */
#define IS_WINOGRAD(row, bits) ((bits) == 16 && (row) % 3 < WINOGRAD_ROWS)

enum {
    PANEL_VECTORS = 2,
    PANEL_COLUMNS = PANEL_VECTORS * LANES,
    /* A tile's sums stay in registers. AVX-512 has 32 of those, and AVX2 has 16. */
    TILE_ROWS = VECTOR_BITS == 512 ? 12 : HAS_VNNI ? 6 : 4,
    INT16_TILE_ROWS = HAS_VNNI && WINOGRAD_ROWS > 0 ? 6 : TILE_ROWS, /* The best on Zen 4 and 5. */
    ROW_MULTIPLE = 12, /* The rows of every tile divide it, and it divides CHUNK_ROWS. */
    LINE_WORDS = 16,
    /* The first tiles of a panel share the work of prefetching the next one. */
    PREFETCHING_TILES = 8,
    PREFETCH_BYTES = 4 * PANEL_COLUMNS / PREFETCHING_TILES, /* For each word of a tile. */
};

/* One block of some rows, and the panel that they are multiplied by. */
typedef struct {
    const InputBlock *rows;
    const uint32_t *panel;
    int64_t n_words, part_words;
    const float *earlier; /* What the results are added to: the bias, or earlier blocks' totals. */
    int64_t earlier_stride;
    float *totals;
    const char *upcoming; /* Weights to fetch meanwhile, since they come from main memory. */
} Tile;

/* Add the dot products of words w and w + 1 to a tile's sums. `weights` points at those of w.
 *
 * `n_rows` and `bits` are constants wherever this is inlined, so that nothing of the loops and the
 * conditions is left.
 */
INLINE void add_two_words(Words sums[TILE_ROWS][PANEL_VECTORS], const InputBlock *rows,
                          const uint32_t *weights, int64_t w, const int n_rows, const int bits) {
    UNROLLED for (int r = 0; r < TILE_ROWS; r++) {
        if (r >= n_rows) continue;
        Words x0 = splat_word(rows[r].words[w]), x1 = splat_word(rows[r].words[w + 1]);
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
            Words w0 = load_words(weights + v * LANES);
            Words w1 = load_words(weights + PANEL_COLUMNS + v * LANES);
            Words sum = sums[r][v];
            if (bits == 8) sum = dot_int8(dot_int8(sum, x0, w0), x1, w1);
            else if (IS_WINOGRAD(r, bits)) sum = dot_int16(sum, add_int16(x0, w1), add_int16(x1, w0));
            else sum = dot_int16(dot_int16(sum, x0, w0), x1, w1);
            sums[r][v] = sum;
        }
    }
}

INLINE void multiply_tile(const Tile *tile, const int n_rows, const int bits) {
    const InputBlock *rows = tile->rows;
    const uint32_t *weights = tile->panel;
    const char *upcoming = tile->upcoming;
    const float *earlier = tile->earlier;
    float *totals = tile->totals;
    int64_t earlier_stride = tile->earlier_stride, n_words = tile->n_words;
    for (int64_t w = 0, part = 0; w < n_words; part++) {
        const uint32_t *scales = weights, *corrections = scales + PANEL_COLUMNS;
        Words sums[TILE_ROWS][PANEL_VECTORS];
        UNROLLED for (int r = 0; r < TILE_ROWS; r++) {
            if (r >= n_rows) continue;
            UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
                Words of_columns = load_words(corrections + v * LANES);
                if (IS_WINOGRAD(r, bits)) sums[r][v] = of_columns + rows[r].corrections[part];
                else sums[r][v] = bits == 8 ? of_columns : splat_word(0);
            }
        }
        weights += 2 * PANEL_COLUMNS;
        for (int64_t end = least(w + tile->part_words, n_words); w < end; w += 4) {
            __builtin_prefetch(upcoming + w * PREFETCH_BYTES, 0, 2);
            add_two_words(sums, rows, weights, w, n_rows, bits);
            add_two_words(sums, rows, weights + 2 * PANEL_COLUMNS, w + 2, n_rows, bits);
            weights += 4 * PANEL_COLUMNS;
        }
        UNROLLED for (int r = 0; r < TILE_ROWS; r++) {
            if (r >= n_rows) continue;
            Floats row_scale = splat(rows[r].scales[part]);
            UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
                Floats scaled = to_floats((Ints)sums[r][v]) * (Floats)load_words(scales + v * LANES);
                Floats before = load(earlier + r * earlier_stride + v * LANES);
                store(totals + r * PANEL_COLUMNS + v * LANES,
                      multiply_add(scaled, row_scale, before));
            }
        }
        earlier = totals, earlier_stride = PANEL_COLUMNS;
    }
}

/* Apply the activation, the multiplier and the residual to some rows of a panel, and write them. */
INLINE void finish_rows(const Linear *l, const float *totals, int64_t row, int64_t end,
                        int64_t column) {
    int64_t n_outputs = l->matrix->n_outputs, activation = l->activation;
    const float *multiplier = l->multiplier, *residual = l->residual;
    float *y = l->y;
    for (; row < end; row++, totals += PANEL_COLUMNS) {
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
            int64_t n_left = n_outputs - column - v * LANES, at = (row + 1) * n_outputs - n_left;
            if (n_left <= 0) continue;
            Floats result = activate(load(totals + v * LANES), activation);
            if (multiplier) result *= load_first(multiplier + at, n_left);
            if (residual) result += load_first(residual + at, n_left);
            store_first(y + at, result, n_left);
        }
    }
}

/* Ask for the memory that `finish_rows` will touch, so that it arrives while the tile is computed. */
INLINE void prefetch_rows(const Linear *l, int64_t row, int64_t end, int64_t column) {
    int64_t n_outputs = l->matrix->n_outputs;
    for (; row < end; row++) {
        for (int64_t c = column; c < least(column + PANEL_COLUMNS, n_outputs); c += LINE_WORDS) {
            int64_t at = row * n_outputs + c;
            __builtin_prefetch(l->y + at, 1, 2);
            if (l->multiplier) __builtin_prefetch(l->multiplier + at, 0, 2);
            if (l->residual) __builtin_prefetch(l->residual + at, 0, 2);
        }
    }
}

/* Multiply a chunk of rows by one panel, which stays in the L1 cache meanwhile. */
INLINE void multiply_panel(const Linear *l, int64_t first_row, int64_t end_row, int64_t block,
                           int64_t column, float *totals, const int bits) {
    const Matrix *m = l->matrix;
    int is_last = block == count_blocks(m) - 1;
    Tile tile = {.rows = l->quantized + block * padded_rows(l) + first_row,
                 .panel = panels(m) + panel_offset(m, block, column),
                 .n_words = words_in_block(m, block),
                 .part_words = m->part_words,
                 .earlier_stride = block ? PANEL_COLUMNS : 0,
                 .totals = totals};
    const char *next_panel = (const char *)(tile.panel + panel_rows(m, tile.n_words) * PANEL_COLUMNS);
    const int tile_rows = bits == 16 ? INT16_TILE_ROWS : TILE_ROWS;
    const int short_tile_rows = tile_rows % ROW_PADDING ? 2 : ROW_PADDING;
    for (int64_t row = first_row, n = 0; row < end_row; n++) {
        int n_rows = end_row - row >= tile_rows ? tile_rows : short_tile_rows;
        int64_t end = least(row + n_rows, l->n_rows);
        tile.earlier = block ? tile.totals : bias(m) + column;
        tile.upcoming = next_panel + least(n, PREFETCHING_TILES) * tile.n_words * PREFETCH_BYTES;
        if (is_last) prefetch_rows(l, row, end, column);
        if (n_rows == tile_rows) multiply_tile(&tile, tile_rows, bits);
        else multiply_tile(&tile, short_tile_rows, bits);
        if (is_last) finish_rows(l, tile.totals, row, end, column);
        row += n_rows, tile.rows += n_rows, tile.totals += n_rows * PANEL_COLUMNS;
    }
}

/* One task is a chunk of rows by a group of columns. The chunks are of nearly equal size. */
static void multiply(void *linear, size_t task) {
    const Linear *l = linear;
    const Matrix *m = l->matrix;
    int64_t n_groups = divide_up(m->n_outputs, GROUP_COLUMNS);
    int64_t chunk_rows = round_up(divide_up(l->n_rows, count_chunks(l)), ROW_MULTIPLE);
    int64_t first_row = (int64_t)task / n_groups * chunk_rows;
    int64_t end_row = least(first_row + chunk_rows, padded_rows(l));
    int64_t group = (int64_t)task % n_groups * GROUP_COLUMNS;
    _Alignas(64) float totals[GROUP_COLUMNS * CHUNK_ROWS]; /* [panels, rows, a panel's columns] */
    for (int64_t block = 0; block < count_blocks(m); block++) {
        for (int64_t c = 0; c < columns_in_group(m, group); c += PANEL_COLUMNS) {
            float *own = totals + c * CHUNK_ROWS;
            if (m->bits == 16) multiply_panel(l, first_row, end_row, block, group + c, own, 16);
            else multiply_panel(l, first_row, end_row, block, group + c, own, 8);
        }
    }
}
