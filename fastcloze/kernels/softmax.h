/* Reduce each row of logits to all that is usually asked of it, while the row is in the cache. */
#pragma once

#include <float.h>
#include <math.h>

#include "activations.h"
#include "kernels.h"
#include "vectors.h"

enum {
    SUMMED_LOGITS = 1024, /* Sums go on in fp64 after so many, lest a large term swallow the tail. */
    RANKED_TARGETS = 4,   /* One pass over the row ranks this many. */
};

/* Return the first of the largest logits. */
static int64_t top_token(const float *logits, int64_t n_logits) {
    Floats highest = splat(-FLT_MAX);
    int64_t top = 0; /* The start of the run of logits that has it. */
    for (int64_t first = 0; first < n_logits; first += SUMMED_LOGITS) {
        Floats some[2] = {highest, highest};
        for (int64_t k = first; k < least(first + SUMMED_LOGITS, n_logits); k += 2 * LANES) {
            UNROLLED for (int i = 0; i < 2; i++) {
                some[i] = maximum(load(logits + k + i * LANES), some[i]);
            }
        }
        Floats found = maximum_of_lanes(maximum(some[0], some[1]));
        if (found[0] > highest[0]) highest = found, top = first;
    }
    while (top < n_logits - 1 && logits[top] != highest[0]) top++;
    return top;
}

/* With d = logit - the top logit, the sums of e^d, of d e^d, and of each class's e^d. */
typedef struct {
    double total, weighted, classes[2];
} Sums;

INLINE Sums sum_exponentials(const Softmax *s, const float *logits, float top,
                             const int has_classes) {
    Sums sums = {0};
    for (int64_t first = 0; first < s->n_logits; first += SUMMED_LOGITS) {
        Floats total = {0}, weighted = {0}, classes[2] = {{0}};
        for (int64_t k = first; k < least(first + SUMMED_LOGITS, s->n_logits); k += LANES) {
            Floats difference = load(logits + k) - top, power = exponential(difference);
            total += power;
            weighted = multiply_add(power, difference, weighted);
            UNROLLED for (int c = 0; c < 2; c++) {
                if (!has_classes) continue;
                classes[c] = multiply_add(power, load(s->classes + c * s->n_logits + k), classes[c]);
            }
        }
        sums.total += sum_of_lanes(total)[0];
        sums.weighted += sum_of_lanes(weighted)[0];
        UNROLLED for (int c = 0; c < 2; c++) sums.classes[c] += sum_of_lanes(classes[c])[0];
    }
    return sums;
}

/* Count the logits above those of some targets, from `first` on and before `end`. */
static void rank_targets(const Softmax *s, const float *logits, int64_t first, int64_t end) {
    Floats thresholds[RANKED_TARGETS];
    Ints counts[RANKED_TARGETS] = {{0}};
    UNROLLED for (int t = 0; t < RANKED_TARGETS; t++) {
        thresholds[t] = splat(logits[s->targets[least(first + t, end - 1)]]);
    }
    for (int64_t k = 0; k < s->n_logits; k += LANES) {
        UNROLLED for (int t = 0; t < RANKED_TARGETS; t++) {
            counts[t] -= load(logits + k) > thresholds[t]; /* True is -1. */
        }
    }
    UNROLLED for (int t = 0; t < RANKED_TARGETS; t++) {
        if (first + t < end) s->n_above[first + t] = sum_of_lanes(to_floats(counts[t]))[0];
    }
}

/* Return the log of the sum of e^(power * d). */
static double log_power_sum(const float *logits, int64_t n_logits, float top, float power) {
    double sum = 0;
    for (int64_t first = 0; first < n_logits; first += SUMMED_LOGITS) {
        Floats some = {0};
        for (int64_t k = first; k < least(first + SUMMED_LOGITS, n_logits); k += LANES)
            some += exponential((load(logits + k) - top) * power);
        sum += sum_of_lanes(some)[0];
    }
    return log(sum / exponential(splat(0))[0]);
}

/* One task is one row. */
static void reduce(void *softmax, size_t row) {
    const Softmax *s = softmax;
    const float *logits = s->logits + (int64_t)row * s->n_logits;
    int64_t top = top_token(logits, s->n_logits), end = s->first_targets[row + 1];
    Sums sums = s->classes ? sum_exponentials(s, logits, logits[top], 1)
                           : sum_exponentials(s, logits, logits[top], 0);
    /* The top token's term is exactly 1, which `exponential` misses in its last bit. It also hides
     * a logit that is not finite, but the weighted sum keeps that. */
    double log_total = log(sums.total / exponential(splat(0))[0]) + 0 * sums.weighted;
    s->top_ids[row] = top;
    s->top_logits[row] = logits[top];
    s->top_log_probs[row] = (float)-log_total;
    s->entropy[row] = (float)(log_total - sums.weighted / sums.total);
    for (size_t c = 0; c < 2; c++)
        s->class_probs[2 * row + c] = (float)(sums.classes[c] / sums.total);
    for (int64_t t = s->first_targets[row]; t < end; t++)
        s->log_probs[t] = logits[s->targets[t]] - logits[top] + s->top_log_probs[row];
    for (int64_t t = s->first_targets[row]; s->n_above && t < end; t += RANKED_TARGETS)
        rank_targets(s, logits, t, end);
    for (int64_t p = 0; p < s->n_powers; p++) {
        /* The last term hands on the NaN of a row that is not finite. */
        double log_sum = log_power_sum(logits, s->n_logits, logits[top], s->powers[p]) + 0 * log_total;
        for (int64_t t = s->first_targets[row]; t < end; t++) {
            double difference = (double)logits[s->targets[t]] - logits[top];
            s->tempered[t * s->n_powers + p] = (float)(s->powers[p] * difference - log_sum);
        }
    }
}
