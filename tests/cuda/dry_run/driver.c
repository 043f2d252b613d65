// Stand-in for the CUDA driver, with the prototypes of its own header.
// It refuses a launch of fastcloze's kernel that a real GPU would refuse, or would fault on.

#include <cuda.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "dry_run.h"
#include "head.h"

// ---- Devices. The driver numbers its attributes and its errors as the runtime does. ----

CUresult cuInit(unsigned flags) { return CUDA_SUCCESS; }

CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = cudaGetErrorString((cudaError_t)error);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) { return (CUresult)cudaGetDeviceCount(count); }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    return (CUresult)cudaDeviceGetAttribute(value, (enum cudaDeviceAttr)attribute, device);
}

CUresult cuDeviceGet(CUdevice *handle, int device) {
    int unused;
    return cuDeviceGetAttribute(&unused, CU_DEVICE_ATTRIBUTE_WARP_SIZE, *handle = device);
}

CUresult cuMemGetInfo_v2(size_t *available, size_t *total) {
    return (CUresult)cudaMemGetInfo(available, total);
}

CUresult cuDeviceTotalMem_v2(size_t *total, CUdevice device) {
    size_t unused;
    return cuMemGetInfo_v2(&unused, total);
}

// ---- Contexts. That of device n has the handle FIRST_CONTEXT + n. ----

#define FIRST_CONTEXT ((size_t)0x7fff00000000) // A handle that is cut to 32 bits is then refused.

static __thread int pushed_device = -1;

CUresult cuDevicePrimaryCtxSetFlags_v2(CUdevice device, unsigned flags) {
    dry_run_log(NULL, "context device=%d flags=%u", device, flags);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    *context = (CUcontext)(FIRST_CONTEXT + device);
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent_v2(CUcontext context) {
    if ((size_t)context - FIRST_CONTEXT >= 64 || pushed_device >= 0)
        return CUDA_ERROR_INVALID_CONTEXT;
    pushed_device = (size_t)context - FIRST_CONTEXT;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent_v2(CUcontext *context) {
    if (pushed_device < 0)
        return CUDA_ERROR_INVALID_CONTEXT;
    *context = (CUcontext)(FIRST_CONTEXT + pushed_device);
    pushed_device = -1;
    return CUDA_SUCCESS;
}

// ---- Modules. Those that the provider loads, with no context pushed, are not checked. ----

struct CUmod_st {
    int device;
};

struct CUfunc_st {
    int device, logit_bytes;
};

// A cubin is an ELF file with its compute capability among the flags.
static int fits_the_device(const unsigned char *cubin) {
    struct cudaDeviceProp p;
    cudaGetDeviceProperties(&p, pushed_device);
    return !memcmp(cubin, "\177ELF", 4) && cubin[cubin[8] < 8 ? 48 : 49] == 10 * p.major + p.minor;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    if (pushed_device >= 0 && !fits_the_device(image))
        return CUDA_ERROR_NO_BINARY_FOR_GPU;
    *(*module = malloc(sizeof **module)) = (struct CUmod_st){pushed_device};
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    int bytes = !strcmp(name, "fused_head_float16") ? 2 : 4 * !strcmp(name, "fused_head_float32");
    if (pushed_device >= 0 && (module->device != pushed_device || !bytes))
        return CUDA_ERROR_NOT_FOUND;
    *(*function = malloc(sizeof **function)) = (struct CUfunc_st){pushed_device, bytes};
    dry_run_register_kernel(*function, name);
    return CUDA_SUCCESS;
}

// ---- Launches and copies ----

static int is_live(const void *pointer, size_t bytes, size_t alignment) {
    return dry_run_device_of(pointer, bytes) == pushed_device && (size_t)pointer % alignment == 0;
}

// Device memory keeps nothing here, so a row is taken to have one target, which is the least.
static int has_sound_pointers(const Request *r, size_t n_rows, size_t logit_bytes) {
    size_t numbers = 4 * n_rows, width = r->row_width;
    return r->n_tokens >= 1 && r->n_tokens <= r->row_width &&
           is_live(r->logits, n_rows * width * logit_bytes, 16) &&
           (!r->bias || is_live(r->bias, 4 * width, 16)) &&
           is_live(r->first_targets, numbers + 4, 4) && is_live(r->targets, numbers, 4) &&
           is_live(r->log_prob, numbers, 4) &&
           (!r->n_powers || (is_live(r->powers, 4 * r->n_powers, 4) &&
                             is_live(r->tempered, numbers * r->n_powers, 4))) &&
           (!r->classes ||
            (is_live(r->classes, 8 * width, 16) && is_live(r->class_probs, 2 * numbers, 4))) &&
           (!r->n_above || (is_live(r->n_above, numbers, 4) && is_live(r->entropy, numbers, 4) &&
                            is_live(r->top_log_probs, numbers, 4) && is_live(r->top_ids, numbers, 4)));
}

CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                        unsigned by, unsigned bz, unsigned shared, CUstream stream, void **arguments,
                        void **extra) {
    if (function->logit_bytes) {
        if (pushed_device < 0 || pushed_device != function->device)
            return CUDA_ERROR_INVALID_CONTEXT;
        if (gy * gz != 1 || bx != THREADS || by * bz != 1 || shared || extra)
            return CUDA_ERROR_INVALID_VALUE;
        if (!has_sound_pointers(arguments[0], gx, function->logit_bytes))
            return CUDA_ERROR_ILLEGAL_ADDRESS;
    }
    return (CUresult)dry_run_launch(function, (dim3){gx, gy, gz}, (dim3){bx, by, bz}, stream);
}

CUresult cuMemcpyDtoHAsync_v2(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
    if (pushed_device < 0 || !is_live((void *)from, bytes, 1))
        return CUDA_ERROR_INVALID_VALUE;
    return (CUresult)cudaMemcpyAsync(to, (void *)from, bytes, cudaMemcpyDeviceToHost, stream);
}

CUresult cuStreamSynchronize(CUstream stream) { return (CUresult)cudaStreamSynchronize(stream); }

// NVRTC asks for the driver's private functions, to use its cache, and does without them.
CUresult cuGetExportTable(const void **table, const CUuuid *id) { return CUDA_ERROR_NOT_SUPPORTED; }
