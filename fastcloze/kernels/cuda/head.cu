/* Reduce each row of logits to all that is usually asked of it, in one pass over the row.
 *
 * Each thread keeps the largest logit that it has met, and its sums relative to that, in fp32. The
 * block then brings them to the row's largest logit, and adds them. A row's first target is ranked
 * in the same pass, and every PER_PASS further targets, or powers, take one more.
 *
 * A row with NaN or +inf gives NaN, and -inf is a token of probability 0, as in a float64 softmax.
 * This file includes no system header, since NVRTC has none. The tests also build it for the host.
 */
#include "head.h"

constexpr int WARP = 32, CHUNK = 8, PER_PASS = 8;
constexpr float LOWEST = -3.402823466e38f;
constexpr float NEGLIGIBLE = -1e4f; /* Its exponential is 0, and 0 times it is not NaN. */

struct Half {
    unsigned short bits;
};

__device__ inline float widened(float x) { return x; }

__device__ inline float widened(Half x) {
#ifdef __CUDA_ARCH__
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
#else
    return half_to_float(x.bits);
#endif
}

/* The values of CHUNK neighbouring tokens. Its alignment lets a thread load them at once. */
template <typename T> struct alignas(16) Chunk {
    T at[CHUNK];
};

template <typename T> __device__ inline Chunk<T> load(const Request &r, const T *row, int first) {
    if (r.row_width % CHUNK == 0) return *reinterpret_cast<const Chunk<T> *>(row + first);
    Chunk<T> chunk;
#pragma unroll
    for (int k = 0; k < CHUNK; k++) chunk.at[k] = first + k < r.n_tokens ? row[first + k] : T{};
    return chunk;
}

__device__ inline float capped(const Request &r, float x) { return r.cap * tanhf(x / r.cap); }

/* The next two functions must round alike, or a target could be ranked below itself. __fadd_rn is
 * never fused with the multiplication before it. */
template <typename T> __device__ inline float logit_of(const Request &r, const T *row, int token) {
    float x = r.cap ? capped(r, widened(row[token])) : widened(row[token]);
    return r.bias ? __fadd_rn(x, r.bias[token]) : x;
}

/* A padding token gets -inf. */
template <typename T>
__device__ inline Chunk<float> logits_of(const Request &r, const T *row, int first) {
    Chunk<T> stored = load(r, row, first);
    Chunk<float> x;
#pragma unroll
    for (int k = 0; k < CHUNK; k++) x.at[k] = widened(stored.at[k]);
    if (r.cap) {
#pragma unroll
        for (int k = 0; k < CHUNK; k++) x.at[k] = capped(r, x.at[k]);
    }
    if (r.bias) {
        Chunk<float> bias = load(r, r.bias, first);
#pragma unroll
        for (int k = 0; k < CHUNK; k++) x.at[k] = __fadd_rn(x.at[k], bias.at[k]);
    }
    if (first + CHUNK > r.n_tokens) {
#pragma unroll
        for (int k = 0; k < CHUNK; k++)
            if (first + k >= r.n_tokens) x.at[k] = __int_as_float(0xff800000);
    }
    return x;
}

struct Target {
    int token;
    float logit;
};

__device__ inline int count_above(const Chunk<float> &x, int first, Target target) {
    int count = 0;
#pragma unroll
    for (int k = 0; k < CHUNK; k++)
        count += first + k < target.token ? x.at[k] >= target.logit : x.at[k] > target.logit;
    return count;
}

/* With d = logit - top, the sums of e^d, of d e^d, and of each class's e^d. */
struct Sums {
    float top = LOWEST, total = 0, weighted = 0, classes[2] = {0, 0};

    __device__ void raise_top(float higher) {
        float shift = fmaxf(top - higher, NEGLIGIBLE), scale = __expf(shift);
        weighted = scale * (weighted + total * shift);
        total *= scale, classes[0] *= scale, classes[1] *= scale;
        top = higher;
    }

    /* Return the exponential. fmaxf drops a NaN, but `total` keeps it. */
    __device__ float add(float logit) {
        float difference = logit - top, power = __expf(difference);
        total += power;
        weighted += power * fmaxf(difference, NEGLIGIBLE);
        return power;
    }
};

/* Merge one value from each thread, and give all of them the same result. */
template <typename T, typename Merge> __device__ inline T across_block(T value, Merge merge) {
    __shared__ T of_warps[THREADS / WARP];
#pragma unroll
    for (int distance = WARP / 2; distance; distance /= 2)
        value = merge(value, __shfl_xor_sync(0xffffffff, value, distance));
    if (threadIdx.x % WARP == 0) of_warps[threadIdx.x / WARP] = value;
    __syncthreads();
    value = of_warps[0];
#pragma unroll
    for (int warp = 1; warp < THREADS / WARP; warp++) value = merge(value, of_warps[warp]);
    __syncthreads(); /* The next call writes `of_warps` again. */
    return value;
}

template <typename T> __device__ inline T block_sum(T value) {
    return across_block(value, [](T a, T b) { return a + b; });
}

/* Rank the targets from `begin` on, but none from `end` on. */
template <typename T>
__device__ inline void rank_together(const Request &r, const T *row, int begin, int end) {
    Target targets[PER_PASS];
    int counts[PER_PASS] = {};
#pragma unroll
    for (int t = 0; t < PER_PASS; t++) {
        int token = r.targets[begin + t < end ? begin + t : begin];
        targets[t] = {token, logit_of(r, row, token)};
    }
    for (int first = threadIdx.x * CHUNK; first < r.n_tokens; first += THREADS * CHUNK) {
        Chunk<float> x = logits_of(r, row, first);
#pragma unroll
        for (int t = 0; t < PER_PASS; t++)
            if (begin + t < end) counts[t] += count_above(x, first, targets[t]);
    }
#pragma unroll
    for (int t = 0; t < PER_PASS; t++) {
        if (begin + t >= end) continue;
        int count = block_sum(counts[t]);
        if (threadIdx.x == 0) r.n_above[begin + t] = count;
    }
}

/* Give the targets' `tempered` for the powers from `first_power` on, in one pass. */
template <typename T>
__device__ inline void temper(const Request &r, const T *row, float top, int first_power) {
    float powers[PER_PASS], sums[PER_PASS] = {};
    const int count = r.n_powers - first_power;
#pragma unroll
    for (int p = 0; p < PER_PASS; p++) powers[p] = r.powers[first_power + (p < count ? p : 0)];
    for (int first = threadIdx.x * CHUNK; first < r.n_tokens; first += THREADS * CHUNK) {
        Chunk<float> x = logits_of(r, row, first);
#pragma unroll
        for (int p = 0; p < PER_PASS; p++) {
            if (p >= count) continue;
#pragma unroll
            for (int k = 0; k < CHUNK; k++) sums[p] += __expf((x.at[k] - top) * powers[p]);
        }
    }
#pragma unroll
    for (int p = 0; p < PER_PASS; p++) {
        if (p >= count) continue;
        const float log_sum = logf(block_sum(sums[p]));
        const int begin = r.first_targets[blockIdx.x], end = r.first_targets[blockIdx.x + 1];
        for (int t = begin + threadIdx.x; t < end; t += THREADS) {
            float difference = logit_of(r, row, r.targets[t]) - top;
            r.tempered[(long long)t * r.n_powers + first_power + p] = powers[p] * difference - log_sum;
        }
    }
}

template <typename T> __device__ inline void reduce_row(const Request &r) {
    const int n = blockIdx.x, begin = r.first_targets[n], end = r.first_targets[n + 1];
    const T *row = static_cast<const T *>(r.logits) + (long long)n * r.row_width;
    const Target first_target = {r.targets[begin], logit_of(r, row, r.targets[begin])};
    Sums sums;
    int top_id = 0, n_above = 0;

    for (int first = threadIdx.x * CHUNK; first < r.n_tokens; first += THREADS * CHUNK) {
        Chunk<float> x = logits_of(r, row, first), powers;
        float highest = x.at[0];
#pragma unroll
        for (int k = 1; k < CHUNK; k++) highest = fmaxf(highest, x.at[k]);
        if (highest > sums.top) {
            sums.raise_top(highest);
#pragma unroll
            for (int k = CHUNK - 1; k >= 0; k--)
                if (x.at[k] == highest) top_id = first + k;
        }
#pragma unroll
        for (int k = 0; k < CHUNK; k++) powers.at[k] = sums.add(x.at[k]);
        if (r.n_above) n_above += count_above(x, first, first_target);
        if (r.classes) {
#pragma unroll
            for (int c = 0; c < 2; c++) {
                Chunk<float> shares = load(r, r.classes + c * r.row_width, first);
#pragma unroll
                for (int k = 0; k < CHUNK; k++) sums.classes[c] += shares.at[k] * powers.at[k];
            }
        }
    }

    const float top = across_block(sums.top, [](float a, float b) { return fmaxf(a, b); });
    if (sums.top < top) top_id = r.n_tokens;
    sums.raise_top(top);
    const float total = block_sum(sums.total); /* It is 0 only if every logit is -inf. */
    const float log_total = total > 0 ? logf(total) : __int_as_float(0x7fc00000);
    for (int t = begin + threadIdx.x; t < end; t += THREADS)
        r.log_prob[t] = logit_of(r, row, r.targets[t]) - top - log_total;
    for (int c = 0; r.classes && c < 2; c++) {
        float of_class = block_sum(c ? sums.classes[1] : sums.classes[0]);
        if (threadIdx.x == 0) r.class_probs[2 * n + c] = of_class / total;
    }
    for (int p = 0; p < r.n_powers; p += PER_PASS) temper(r, row, top, p);
    if (!r.n_above) return;

    const float weighted = block_sum(sums.weighted);
    top_id = across_block(top_id, [](int a, int b) { return a < b ? a : b; });
    n_above = block_sum(n_above);
    if (threadIdx.x == 0) {
        r.entropy[n] = log_total - weighted / total;
        r.top_log_probs[n] = -log_total;
        r.top_ids[n] = top_id;
        r.n_above[begin] = n_above;
    }
    for (int t = begin + 1; t < end; t += PER_PASS) rank_together(r, row, t, end);
}

extern "C" __global__ void __launch_bounds__(THREADS) fused_head_float16(const Request request) {
    reduce_row<Half>(request);
}

extern "C" __global__ void __launch_bounds__(THREADS) fused_head_float32(const Request request) {
    reduce_row<float>(request);
}
