/* Choose an instruction set when the library is loaded. This file itself runs on any x86-64 CPU. */
#include "library.h"

#include <cpuid.h>
#include <stdlib.h>
#include <string.h>

/* They are weak, because the build leaves out one that its tools are too old for. */
extern const Kernels avx2 __attribute__((weak)), avx_vnni __attribute__((weak)),
    avx512 __attribute__((weak)), avx512_vnni __attribute__((weak)),
    avx512_vnni_amd __attribute__((weak));

const Kernels *kernels;

/* FASTCLOZE_INSTRUCTION_SET rules out all but one, so that they can be compared on one machine. */
static void prefer(const Kernels *candidate, int is_supported) {
    const char *only = getenv("FASTCLOZE_INSTRUCTION_SET");
    if (candidate && is_supported && (!only || !*only || !strcmp(only, candidate->name)))
        kernels = candidate;
}

/* The compiler's own test also asks whether the system saves the vector registers. Only recent
 * compilers know the two kinds of VNNI, so CPUID is asked for those. */
__attribute__((constructor)) static void choose_kernels(void) {
    __builtin_cpu_init();
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return;
    int has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
    unsigned last_subleaf, eax, ebx, ecx, edx;
    __cpuid_count(7, 0, last_subleaf, ebx, ecx, edx);
    int has_avx512_vnni = has_avx512 && ecx & 1 << 11;
    __cpuid_count(7, 1, eax, ebx, ecx, edx);
    int has_avx_vnni = last_subleaf >= 1 && eax & 1 << 4;

    prefer(&avx2, 1); /* From the slowest to the fastest. */
    prefer(&avx512, has_avx512);
    prefer(&avx_vnni, has_avx_vnni);
    int is_amd = __builtin_cpu_is("amd"); /* Both of these run on either maker's CPUs. */
    prefer(is_amd ? &avx512_vnni : &avx512_vnni_amd, has_avx512_vnni);
    prefer(is_amd ? &avx512_vnni_amd : &avx512_vnni, has_avx512_vnni);
}

const char *fastcloze_instruction_set(void) { return kernels ? kernels->name : NULL; }

int64_t fastcloze_matrix_bytes(const Matrix *matrix) { return matrix_bytes(matrix); }

void fastcloze_pack(Matrix *matrix, const Unpacked *source) { kernels->pack(matrix, source); }
