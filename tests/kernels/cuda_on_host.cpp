// The GPU's kernel on the host, with a thread for each thread of a block.
//
// As a library it offers `launch`. As a program it reads requests from stdin, each array in an
// allocation of exactly its size, so that the sanitizers see any access beyond one.
#include <pthread.h>

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#include "head.h"

#define __device__
#define __global__
#define __launch_bounds__(threads)
#define __shared__ static // One block runs at a time.
#define __expf expf

static thread_local struct { unsigned x; } threadIdx, blockIdx;
static pthread_barrier_t whole_block, warps[THREADS / 32];

static void __syncthreads() { pthread_barrier_wait(&whole_block); }

// A warp's lanes all arrive, or this hangs. Two sets of slots, used in turn, need only one barrier.
template <typename T> static T __shfl_xor_sync(unsigned lanes, T value, int distance) {
    static T slots[2][THREADS];
    static thread_local int turn;
    if (lanes != 0xffffffff || distance < 1 || distance > 31) abort();
    slots[turn ^= 1][threadIdx.x] = value;
    pthread_barrier_wait(&warps[threadIdx.x / 32]);
    return slots[turn][threadIdx.x ^ distance];
}

static float __fadd_rn(float a, float b) { return a + b; }

static float __int_as_float(unsigned bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

static float half_to_float(unsigned short bits) {
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                 : exponent     ? ldexpf(1024 + fraction, exponent - 25)
                                : ldexpf(fraction, -24);
    return bits >> 15 ? -size : size;
}

#include "head.cu"

extern "C" void launch(const Request *request, int n_rows, int is_half) {
    pthread_barrier_init(&whole_block, nullptr, THREADS);
    for (auto &warp : warps) pthread_barrier_init(&warp, nullptr, 32);
    std::vector<std::thread> threads;
    for (unsigned thread = 0; thread < THREADS; thread++)
        threads.emplace_back([=] {
            for (int row = 0; row < n_rows; row++) {
                threadIdx.x = thread, blockIdx.x = row;
                (is_half ? fused_head_float16 : fused_head_float32)(*request);
                __syncthreads();
            }
        });
    for (auto &thread : threads) thread.join();
    pthread_barrier_destroy(&whole_block);
    for (auto &warp : warps) pthread_barrier_destroy(&warp);
}

// A request is its four numbers, and then each array in the order of `Request`, after its size.
// The answer is every array again.
int main() {
    constexpr int N_ARRAYS = 13;
    for (float numbers[4]; fread(numbers, sizeof numbers, 1, stdin);) {
        void *arrays[N_ARRAYS] = {};
        int64_t sizes[N_ARRAYS];
        for (int n = 0; n < N_ARRAYS; n++) {
            if (!fread(&sizes[n], 8, 1, stdin)) return 1;
            if (sizes[n] && !fread(arrays[n] = malloc(sizes[n]), sizes[n], 1, stdin)) return 1;
        }
        Request request;
        memcpy(&request, arrays, sizeof arrays);
        request.n_tokens = numbers[0], request.row_width = numbers[1], request.cap = numbers[2];
        request.n_powers = sizes[5] / 4;
        launch(&request, sizes[3] / 4 - 1, numbers[3]);
        for (int n = 0; n < N_ARRAYS; n++) {
            if (sizes[n]) fwrite(arrays[n], sizes[n], 1, stdout);
            free(arrays[n]);
        }
        fflush(stdout);
    }
}
