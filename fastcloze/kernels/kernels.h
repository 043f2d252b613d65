/* What the code of each instruction set offers. Its tasks may run at once, in any order. */
#pragma once

#include "linear.h"

/* One call of attention. Token i attends to token j if each of the optional rules allows it. */
typedef struct {
    int64_t n_sequences, length, n_heads, n_key_heads, width;
    const float *query;       /* [sequences, length, heads, width], as is y. */
    const float *key, *value; /* [sequences, length, key heads, width] */
    const int64_t *ends;      /* [sequences, length]. The rule is j <= i < ends[j]. */
    const int64_t *positions; /* [sequences, length]. If NULL, a token's position is its index. */
    int64_t window;           /* If it is not 0, the positions must be less than this apart. */
    float scale, cap;         /* If `cap` is not 0, a score s becomes cap * tanh(s / cap). */
    float *y;
    _Atomic int is_out_of_memory;
} Attention;

static inline size_t count_attention_tasks(const Attention *a) {
    return (size_t)(a->n_sequences * a->n_heads);
}

/* One call of softmax. If a row has a NaN or an infinity, its log probabilities are NaN. */
typedef struct {
    int64_t n_logits;             /* A multiple of PADDING. */
    const float *logits;          /* [rows, logits] */
    const int64_t *first_targets; /* [rows + 1]. Each row's targets begin here among all of them. */
    const int64_t *targets;       /* Token ids. */
    const float *classes;         /* [2, logits], or NULL. A token's share in each of two classes. */
    float *log_probs, *n_above;   /* For each target. If `n_above` is NULL, none is ranked. */
    int64_t *top_ids;             /* These are for each row. Of equal logits, the first is the top. */
    float *top_logits, *top_log_probs, *entropy;
    float *class_probs; /* [rows, 2] */
    int64_t n_powers;
    const float *powers; /* Each is above 0. */
    float *tempered; /* [targets, powers]: the log probability with the logits times that power. */
} Softmax;

typedef struct {
    const char *name;
    void (*pack)(Matrix *matrix, const Unpacked *source);
    void (*quantize)(void *linear, size_t task); /* All of these end before `multiply` starts. */
    void (*multiply)(void *linear, size_t task);
    void (*attend)(void *attention, size_t task);
    void (*reduce)(void *softmax, size_t row);
} Kernels;
