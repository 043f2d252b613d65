/* Scaled dot-product attention in fp32, for plain sequences and for packed prefix trees.
 *
 * Each sum over keys runs in their order, and a hidden key adds exactly 0. So a token's result does
 * not depend on where in a tree it stands, down to the last bit, which int8's rounding would
 * otherwise let grow. No length-by-length tensor is made, and hidden keys are mostly skipped.
 */
#pragma once

#include <float.h>
#include <stdlib.h>

#include "activations.h"
#include "kernels.h"
#include "vectors.h"

enum {
    TILE_KEYS = 8,                /* Scores are computed for LANES queries by this many keys. */
    TILE_QUERIES = LANES / 2,     /* Values are summed for this many queries, */
    TILE_VECTORS = 2,             /* by this many vectors of channels. */
};

/* One head of one sequence. Its keys and values are copied, so that they lie together in the cache. */
typedef struct {
    const Attention *attention;
    const int64_t *positions, *ends;
    int64_t padded_width;
    Floats *queries;      /* [width]. Each lane is a query. */
    Floats *scores;       /* [visible keys]. They become the attention weights. */
    float *keys, *values; /* [length, padded width] */
    int64_t *visible, n_visible; /* The keys that any of the present queries attends to. */
} Head;

INLINE int32_t position_of(const Head *h, int64_t token) {
    return (int32_t)(h->positions ? h->positions[token] : token);
}

/* Give -1 in the lanes whose query attends to `key`, and 0 in the others. */
INLINE Ints attends(const Head *h, Ints queries, Ints positions, int64_t key) {
    Ints distance = positions - position_of(h, key);
    int32_t window = (int32_t)h->attention->window;
    Ints is_near = window ? (distance < window) & (distance > -window) : (Ints)splat_word(~0u);
    return h->ends ? is_near & (queries >= (int32_t)key) & (queries < (int32_t)h->ends[key]) : is_near;
}

static void list_visible_keys(Head *h, int64_t first, int64_t end, Ints positions) {
    int64_t lowest = positions[0], highest = positions[0], window = h->attention->window;
    for (int64_t lane = 1; lane < end - first; lane++) {
        lowest = least(lowest, positions[lane]);
        highest = -least(-highest, -positions[lane]);
    }
    h->n_visible = 0;
    for (int64_t key = 0; key < (h->ends ? end : h->attention->length); key++) {
        int64_t position = position_of(h, key);
        int is_near = !window || (lowest - position < window && position - highest < window);
        if (is_near && (!h->ends || h->ends[key] > first)) h->visible[h->n_visible++] = key;
    }
}

static void compute_scores(const Head *h) {
    const Attention *a = h->attention;
    for (int64_t first = 0; first < h->n_visible; first += TILE_KEYS) {
        const float *keys[TILE_KEYS];
        Floats sums[TILE_KEYS];
        UNROLLED for (int k = 0; k < TILE_KEYS; k++) {
            keys[k] = h->keys + h->visible[least(first + k, h->n_visible - 1)] * h->padded_width;
            sums[k] = splat(0);
        }
        for (int64_t c = 0; c < a->width; c++) {
            UNROLLED for (int k = 0; k < TILE_KEYS; k++) {
                sums[k] = multiply_add(h->queries[c], splat(keys[k][c]), sums[k]);
            }
        }
        UNROLLED for (int k = 0; k < TILE_KEYS; k++) h->scores[first + k] = sums[k] * a->scale;
    }
}

/* Turn the scores into softmax's numerators, and give its denominators. */
static Floats exponentiate(const Head *h, Ints queries, Ints positions) {
    float cap = h->attention->cap;
    Floats highest = splat(-FLT_MAX), total = {0};
    for (int64_t k = 0; k < h->n_visible; k++) {
        Ints seen = attends(h, queries, positions, h->visible[k]);
        Floats score = h->scores[k];
        total += (Floats)((Ints)(0 * score) & seen); /* It is NaN if the score is not finite. */
        if (cap) h->scores[k] = score = cap * hyperbolic_tangent(score / cap);
        highest = maximum(highest, (Floats)(((Ints)score & seen) | ((Ints)highest & ~seen)));
    }
    for (int64_t k = 0; k < h->n_visible; k++) {
        Ints seen = attends(h, queries, positions, h->visible[k]);
        h->scores[k] = (Floats)((Ints)exponential(h->scores[k] - highest) & seen);
        total += h->scores[k];
    }
    return total;
}

/* Write the weighted sums of the values, for TILE_QUERIES lanes from `first_lane` on. */
static void sum_values(const Head *h, int first_lane, int64_t n_queries, Floats totals, float *y) {
    int64_t width = h->attention->width, stride = h->attention->n_heads * width;
    for (int64_t c = 0; c < width; c += TILE_VECTORS * LANES) {
        Floats sums[TILE_QUERIES][TILE_VECTORS];
        UNROLLED for (int q = 0; q < TILE_QUERIES; q++) sums[q][0] = sums[q][1] = splat(0);
        for (int64_t k = 0; k < h->n_visible; k++) {
            const float *value = h->values + h->visible[k] * h->padded_width + c;
            const float *weights = (const float *)(h->scores + k) + first_lane;
            UNROLLED for (int q = 0; q < TILE_QUERIES; q++) {
                UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
                    sums[q][v] = multiply_add(splat(weights[q]), load(value + v * LANES), sums[q][v]);
                }
            }
        }
        UNROLLED for (int q = 0; q < TILE_QUERIES; q++) {
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
                int64_t lane = first_lane + q, at = c + v * LANES;
                if (lane >= n_queries || at >= width) continue;
                store_first(y + lane * stride + at, sums[q][v] * (1 / totals[lane]), width - at);
            }
        }
    }
}

/* Attend from up to LANES queries. `query` and `y` point at this head of the first of them. */
static void attend_from(Head *h, int64_t first, const float *query, float *y) {
    const Attention *a = h->attention;
    int64_t n_queries = least(LANES, a->length - first);
    Ints queries = lane_numbers() + (int32_t)first, positions = {0};
    memset(h->queries, 0, (size_t)a->width * sizeof(Floats));
    for (int lane = 0; lane < n_queries; lane++) {
        positions[lane] = position_of(h, first + lane);
        const float *row = query + lane * a->n_heads * a->width;
        for (int64_t c = 0; c < a->width; c++) ((float *)h->queries)[c * LANES + lane] = row[c];
    }
    list_visible_keys(h, first, first + n_queries, positions);
    compute_scores(h);
    Floats totals = exponentiate(h, queries, positions);
    for (int lane = 0; lane < n_queries; lane += TILE_QUERIES) sum_values(h, lane, n_queries, totals, y);
}

static void copy_head(const Head *h, const float *from, float *to) {
    const Attention *a = h->attention;
    for (int64_t token = 0; token < a->length; token++, from += a->n_key_heads * a->width) {
        for (int64_t c = 0; c < h->padded_width; c += LANES, to += LANES)
            store(to, c < a->width ? load_first(from + c, a->width - c) : splat(0));
    }
}

/* One task is one head of one sequence. */
static void attend(void *attention, size_t task) {
    Attention *a = attention;
    int64_t start = (int64_t)task / a->n_heads * a->length, head = (int64_t)task % a->n_heads;
    Head h = {.attention = a,
              .positions = a->positions ? a->positions + start : NULL,
              .ends = a->ends ? a->ends + start : NULL,
              .padded_width = round_up(a->width, TILE_VECTORS * LANES)};
    int64_t n_vectors = a->width + round_up(a->length, TILE_KEYS), n_copied = a->length * h.padded_width;
    int64_t n_bytes = 4 * (n_vectors * LANES + 2 * n_copied) + 8 * a->length;
    if (!(h.queries = aligned_alloc(sizeof(Floats), (size_t)round_up(n_bytes, sizeof(Floats))))) {
        a->is_out_of_memory = 1;
        return;
    }
    h.scores = h.queries + a->width;
    h.keys = (float *)(h.queries + n_vectors);
    h.values = h.keys + n_copied;
    h.visible = (int64_t *)(h.values + n_copied);

    int64_t key_head = start * a->n_key_heads + head / (a->n_heads / a->n_key_heads);
    copy_head(&h, a->key + key_head * a->width, h.keys);
    copy_head(&h, a->value + key_head * a->width, h.values);
    for (int64_t first = 0; first < a->length; first += LANES) {
        int64_t at = ((start + first) * a->n_heads + head) * a->width;
        attend_from(&h, first, a->query + at, a->y + at);
    }
    free(h.queries);
}
