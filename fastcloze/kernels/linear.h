/* A linear layer in integers: y = activation(x @ W + bias) * multiplier + residual.
 *
 * W is packed once. Each call quantizes the rows of x, multiplies in integers, and scales the sums
 * back to fp32. The input channels are cut into blocks that suit the caches, and a block into parts.
 * Within a part each row of x and each column of W has its own scale. So a row's result does not
 * depend on the other rows, on the tiles or on the threads. Shorter parts round less, and cost more.
 *
 * A word is 32 bits, and holds two int16 channels or four int8 channels. One instruction multiplies
 * two words channel by channel and adds up the results, so both types share the layout and the loops.
 *
 * In int16 the scales limit a part's Euclidean norm, and by Cauchy-Schwarz its dot product then
 * fits 32 bits, whatever the data. In int8 a part is too short to overflow. A NaN or an infinity
 * in a part makes its scale NaN, and with it every result that the part contributes to.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum {
    BLOCK_WORDS = 192,   /* 384 channels in int16, and 768 in int8. */
    MAX_PARTS = 8,       /* Of a block. */
    PADDING = 32,        /* Channels and columns are padded with zeros to a multiple of this. */
    ROW_PADDING = 4,     /* So are the quantized rows, to a multiple of this. */
    GROUP_COLUMNS = 128, /* One task multiplies this many columns */
    CHUNK_ROWS = 192,    /* by up to this many rows, which together fit the L2 cache. */
    QUANTIZE_ROWS = 16,  /* One task quantizes this many rows. */
};

enum Activation { IDENTITY, RELU, SILU, GELU, GELU_TANH };

/* The start of a packed matrix. `packing.py` fills it in, and declares the same fields.
 *
 * Three vectors of padded length follow it: `input_mean` and `input_gain`, by which x becomes
 * (x - mean) * gain before it is quantized, and `bias`. Then come the panels: see `panel_offset`.
 */
typedef struct {
    int64_t bits;            /* 8 or 16. */
    int64_t n_inputs, n_outputs;
    int64_t part_words;    /* A multiple of 16 that divides BLOCK_WORDS. In int8 it is all of them. */
    int64_t rotation_size; /* int8 applies a Hadamard transform to each run of so many channels. */
    int64_t zero_point;    /* The uint8 that stands for 0 in int8's inputs. */
    int64_t unused[2];     /* They keep what follows on a cache line's boundary. */
} Matrix;

/* What a matrix is packed from. Strides count elements. */
typedef struct {
    const void *weights; /* float for int16, and int8_t for int8. */
    int64_t input_stride, output_stride;
    const float *weight_mean;   /* For int16: W becomes (W - weight_mean) / input_gain. */
    const float *weight_scales; /* For int8: one for each column. */
    const float *input_mean, *input_gain, *bias;
} Unpacked;

/* One block of one quantized row. */
typedef struct {
    uint32_t words[BLOCK_WORDS];
    float scales[MAX_PARTS];
    uint32_t corrections[MAX_PARTS]; /* For Winograd's inner product: see `multiply.h`. */
} InputBlock;

/* One call of a layer. */
typedef struct {
    const Matrix *matrix;
    int64_t n_rows, activation;
    const float *x; /* [rows, inputs] */
    const float *multiplier, *residual; /* Each has the shape of y, or is NULL. */
    InputBlock *quantized;              /* [blocks, padded rows]. */
    float *y;
} Linear;

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

static inline int64_t padded_inputs(const Matrix *m) { return round_up(m->n_inputs, PADDING); }
static inline int64_t padded_outputs(const Matrix *m) { return round_up(m->n_outputs, PADDING); }
static inline int64_t channels_per_word(const Matrix *m) { return 32 / m->bits; }
static inline int64_t count_words(const Matrix *m) { return padded_inputs(m) / channels_per_word(m); }
static inline int64_t count_blocks(const Matrix *m) { return divide_up(count_words(m), BLOCK_WORDS); }

static inline int64_t words_in_block(const Matrix *m, int64_t block) {
    return least(BLOCK_WORDS, count_words(m) - block * BLOCK_WORDS);
}

/* A part's rows in a panel are its scales, its corrections, and one for each word. */
static inline int64_t panel_rows(const Matrix *m, int64_t n_words) {
    return n_words + 2 * divide_up(n_words, m->part_words);
}

static inline int64_t columns_in_group(const Matrix *m, int64_t first_column) {
    return least(GROUP_COLUMNS, padded_outputs(m) - first_column);
}

static inline float *input_mean(const Matrix *m) { return (float *)(m + 1); }
static inline float *input_gain(const Matrix *m) { return input_mean(m) + padded_inputs(m); }
static inline float *bias(const Matrix *m) { return input_gain(m) + padded_inputs(m); }
static inline uint32_t *panels(const Matrix *m) { return (uint32_t *)(bias(m) + padded_outputs(m)); }

/* Give the place, in words, of the panel that begins at `column`.
 *
 * A panel is one block of a few columns. Panels lie in the order in which they are read: by group,
 * block and column.
 */
static inline int64_t panel_offset(const Matrix *m, int64_t block, int64_t column) {
    int64_t group = column - column % GROUP_COLUMNS;
    return group * panel_rows(m, count_words(m)) +
           block * panel_rows(m, BLOCK_WORDS) * columns_in_group(m, group) +
           (column - group) * panel_rows(m, words_in_block(m, block));
}

static inline int64_t count_panel_words(const Matrix *m) {
    return padded_outputs(m) * panel_rows(m, count_words(m));
}

static inline int64_t matrix_bytes(const Matrix *m) {
    return (int64_t)sizeof *m + 4 * (2 * padded_inputs(m) + padded_outputs(m) + count_panel_words(m));
}

static inline int64_t padded_rows(const Linear *l) { return round_up(l->n_rows, ROW_PADDING); }
static inline int64_t count_chunks(const Linear *l) { return divide_up(l->n_rows, CHUNK_ROWS); }

static inline int64_t quantized_bytes(const Linear *l) {
    return count_blocks(l->matrix) * padded_rows(l) * (int64_t)sizeof(InputBlock);
}

static inline size_t count_quantize_tasks(const Linear *l) {
    return (size_t)divide_up(l->n_rows, QUANTIZE_ROWS);
}

static inline size_t count_multiply_tasks(const Linear *l) {
    return (size_t)(count_chunks(l) * divide_up(l->matrix->n_outputs, GROUP_COLUMNS));
}
