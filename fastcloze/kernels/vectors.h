/* The few vector operations that the kernels are written in.
 *
 * The build defines VECTOR_BITS (256 or 512) and HAS_VNNI (0 or 1). Arithmetic is written with the
 * operators of GCC's vector types, which clang has too.
 */
#pragma once

#include <stdint.h>
#include <string.h>

#ifndef EMULATED_INTRINSICS /* The tests bring their own, for instructions that their CPU lacks. */
#include <immintrin.h>
#endif

#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__
#define UNROLLED _Pragma("unroll")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif

enum { LANES = VECTOR_BITS / 32 };

typedef float Floats __attribute__((vector_size(VECTOR_BITS / 8), may_alias));
typedef int32_t Ints __attribute__((vector_size(VECTOR_BITS / 8)));
typedef uint32_t Words __attribute__((vector_size(VECTOR_BITS / 8))); /* Their sums may wrap. */

#if VECTOR_BITS == 512
#define INTRINSIC(name) _mm512_##name
typedef __m512i Raw;
#else
#define INTRINSIC(name) _mm256_##name
typedef __m256i Raw;
#endif

INLINE Floats splat(float value) { return INTRINSIC(set1_ps)(value); }
INLINE Words splat_word(uint32_t word) { return (Words)INTRINSIC(set1_epi32)((int32_t)word); }
INLINE Floats load(const float *from) { return INTRINSIC(loadu_ps)(from); }
INLINE void store(float *to, Floats v) { INTRINSIC(storeu_ps)(to, v); }
INLINE Words load_words(const uint32_t *from) { return (Words)load((const float *)from); }
INLINE void store_words(uint32_t *to, Words v) { store((float *)to, (Floats)v); }

/* Load the first `count` lanes, and leave the others 0. `count` may exceed LANES. */
INLINE Floats load_first(const float *from, int64_t count) {
    if (count >= LANES) return load(from);
    float lanes[LANES] = {0};
    memcpy(lanes, from, (size_t)count * sizeof(float));
    return load(lanes);
}

INLINE void store_first(float *to, Floats v, int64_t count) {
    if (count >= LANES) {
        store(to, v);
        return;
    }
    float lanes[LANES];
    store(lanes, v);
    memcpy(to, lanes, (size_t)count * sizeof(float));
}

/* If either is NaN, these two give `b`. */
INLINE Floats maximum(Floats a, Floats b) { return INTRINSIC(max_ps)(a, b); }
INLINE Floats minimum(Floats a, Floats b) { return INTRINSIC(min_ps)(a, b); }

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return INTRINSIC(fmadd_ps)(a, b, c); }
INLINE Ints nearest(Floats v) { return (Ints)INTRINSIC(cvtps_epi32)(v); }
INLINE Floats to_floats(Ints v) { return INTRINSIC(cvtepi32_ps)((Raw)v); }

/* Give the larger magnitude. Compared by their bits, NaN exceeds infinity, and so is never lost. */
INLINE Floats larger_magnitude(Floats magnitude, Floats v) {
    return (Floats)INTRINSIC(max_epi32)((Raw)magnitude, (Raw)((Ints)v & 0x7fffffff));
}

INLINE Ints lane_numbers(void) {
    static const uint32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (Ints)load_words(numbers);
}

/* Exchange each lane i with lane i ^ distance. */
INLINE Floats exchange(Floats v, int distance) {
    Raw partners = (Raw)(lane_numbers() ^ distance);
#if VECTOR_BITS == 512
    return _mm512_permutexvar_ps(partners, v);
#else
    return _mm256_permutevar8x32_ps(v, partners);
#endif
}

/* These three reduce across the lanes, and put the result in every lane. */
INLINE Floats sum_of_lanes(Floats v) {
    UNROLLED for (int distance = 1; distance < LANES; distance *= 2) v += exchange(v, distance);
    return v;
}

INLINE Floats maximum_of_lanes(Floats v) {
    UNROLLED for (int distance = 1; distance < LANES; distance *= 2) {
        v = maximum(v, exchange(v, distance));
    }
    return v;
}

INLINE Floats magnitude_of_lanes(Floats v) {
    UNROLLED for (int distance = 1; distance < LANES; distance *= 2) {
        v = larger_magnitude(v, exchange(v, distance));
    }
    return v;
}

/* Store the lanes side by side in a narrower type, which they must fit. */
#if VECTOR_BITS == 512
INLINE void store_int16(void *to, Ints v) { _mm256_storeu_si256(to, _mm512_cvtepi32_epi16((Raw)v)); }
INLINE void store_uint8(void *to, Ints v) { _mm_storeu_si128(to, _mm512_cvtepi32_epi8((Raw)v)); }
#else
INLINE __m128i as_int16(Ints v) {
    return _mm_packs_epi32(_mm256_castsi256_si128((Raw)v), _mm256_extracti128_si256((Raw)v, 1));
}
INLINE void store_int16(void *to, Ints v) { _mm_storeu_si128(to, as_int16(v)); }
INLINE void store_uint8(void *to, Ints v) {
    _mm_storel_epi64(to, _mm_packus_epi16(as_int16(v), as_int16(v)));
}
#endif

INLINE Words add_int16(Words a, Words b) { return (Words)INTRINSIC(add_epi16)((Raw)a, (Raw)b); }

/* To each lane of `sum`, add the dot product of two words of int16. */
INLINE Words dot_int16(Words sum, Words a, Words b) {
#if HAS_VNNI
    return (Words)INTRINSIC(dpwssd_epi32)((Raw)sum, (Raw)a, (Raw)b);
#else
    return sum + (Words)INTRINSIC(madd_epi16)((Raw)a, (Raw)b);
#endif
}

/* The same for a word of uint8 and a word of int8.
 *
 * Without VNNI, x86 adds the products of channels 2k and 2k + 1 in 16 bits, and clips the sum.
 * The stored weights are scaled so that it always fits.
 */
INLINE Words dot_int8(Words sum, Words inputs, Words weights) {
#if HAS_VNNI
    return (Words)INTRINSIC(dpbusd_epi32)((Raw)sum, (Raw)inputs, (Raw)weights);
#else
    Words pairs = (Words)INTRINSIC(maddubs_epi16)((Raw)inputs, (Raw)weights);
    return dot_int16(sum, pairs, splat_word(0x00010001));
#endif
}
