/* x86's vector instructions in portable C, from SIMDe, with the few that its version 0.7 lacks. */
#define EMULATED_INTRINSICS
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <math.h>
#include <simde/x86/avx2.h>
#include <simde/x86/avx512.h>
#include <simde/x86/fma.h>

#undef _mm512_madd_epi16 /* Its alias has the wrong arguments. */
#define _mm512_madd_epi16 simde_mm512_madd_epi16

#define VECTOR_OF(type) type __attribute__((vector_size(16 * sizeof(type))))
#define CONVERTED(v, from, to) __builtin_convertvector((VECTOR_OF(from))(v), VECTOR_OF(to))

#ifndef _mm512_cvtepi32_epi16
#define _mm512_cvtepi32_epi16(v) ((__m256i)CONVERTED(v, int32_t, int16_t))
#define _mm512_cvtepi32_epi8(v) ((__m128i)CONVERTED(v, int32_t, int8_t))
#endif
#ifndef _mm512_cvtepi32_ps
#define _mm512_cvtepi32_ps(v) CONVERTED(v, int32_t, float)
#endif

/* Like the instruction, it gives the least integer for a value that does not fit. */
#undef _mm512_cvtps_epi32
#undef _mm256_cvtps_epi32
#define DEFINE_ROUNDING(name, floats, integers)                                     \
    static inline integers name(floats v) {                                         \
        int32_t lanes __attribute__((vector_size(sizeof v)));                       \
        for (size_t i = 0; i < sizeof v / 4; i++)                                   \
            lanes[i] = fabsf(v[i]) < 2147483648.0f ? (int32_t)rintf(v[i]) : INT32_MIN; \
        return (integers)lanes;                                                     \
    }
DEFINE_ROUNDING(_mm512_cvtps_epi32, __m512, __m512i)
DEFINE_ROUNDING(_mm256_cvtps_epi32, __m256, __m256i)
