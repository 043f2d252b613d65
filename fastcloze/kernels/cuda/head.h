/* What the host hands to the kernel in head.cu. `Request` in __init__.py has the same fields. */
#pragma once

#ifndef THREADS
#define THREADS 256 /* Of a block, which takes one row. The grid has a block for each row. */
#endif

typedef struct {
    /* A token's logit is cap * tanh(x / cap) + bias, where x is its number in `logits`. */
    const void *logits;       /* [rows, row_width], in fp16 or fp32 */
    const float *bias;        /* [row_width], or null */
    const float *classes;     /* [2, row_width]: each token's share in two classes, or null */
    const int *first_targets; /* [rows + 1]: where each row's targets begin. Each has some. */
    const int *targets;       /* [targets]: token ids */
    const float *powers;      /* [n_powers], each above 0 */

    float *log_prob;    /* [targets] */
    float *class_probs; /* [rows, 2], if there are classes */
    float *tempered;    /* [targets, n_powers]: as `log_prob`, with the logits times that power */
    /* The next four are all null, or none is. Of two equal logits, the lower id counts as above. */
    float *n_above;       /* [targets] */
    float *entropy;       /* [rows], in nats */
    float *top_log_probs; /* [rows] */
    int *top_ids;         /* [rows] */

    int n_tokens, row_width; /* The rest of a row is padding. */
    int n_powers;
    float cap;               /* 0 for none */
} Request;
