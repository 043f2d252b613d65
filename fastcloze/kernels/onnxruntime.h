/* The part of ONNX Runtime's C interface that the operators need. Its wheels carry no header.
 *
 * The interface is a table of functions that only ever grows, so each keeps its place in it.
 * tests/kernels/check_interface.c compares these places and types with the real header.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef struct OrtApi OrtApi;
typedef struct OrtApiBase OrtApiBase;
typedef struct OrtCustomOp OrtCustomOp;
typedef struct OrtCustomOpDomain OrtCustomOpDomain;
typedef struct OrtKernelContext OrtKernelContext;
typedef struct OrtKernelInfo OrtKernelInfo;
typedef struct OrtSessionOptions OrtSessionOptions;
typedef struct OrtStatus OrtStatus; /* NULL means success. */
typedef struct OrtTensorTypeAndShapeInfo OrtTensorTypeAndShapeInfo;
typedef struct OrtValue OrtValue;

enum {
    API_VERSION = 17, /* The first with KernelContext_ParallelFor. */
    ERROR_FAIL = 1,
    TENSOR_FLOAT = 1,
    TENSOR_UINT8 = 2,
    TENSOR_INT64 = 7,
    ARGUMENT_REQUIRED = 0,
    ARGUMENT_OPTIONAL = 1,
    MEMORY_DEFAULT = 0,
};

typedef struct {
    const OrtApi *(*GetApi)(uint32_t version);
} ApiBase;

/* Each gap is named for the places that it skips. */
typedef struct {
    OrtStatus *(*CreateStatus)(unsigned code, const char *message);
    void *skip_1_to_25[25];
    OrtStatus *(*CreateCustomOpDomain)(const char *name, OrtCustomOpDomain **domain);
    OrtStatus *(*CustomOpDomain_Add)(OrtCustomOpDomain *, const OrtCustomOp *);
    OrtStatus *(*AddCustomOpDomain)(OrtSessionOptions *, OrtCustomOpDomain *);
    void *skip_29_to_50[22];
    OrtStatus *(*GetTensorMutableData)(OrtValue *, void **data);
    void *skip_52_to_60[9];
    OrtStatus *(*GetDimensionsCount)(const OrtTensorTypeAndShapeInfo *, size_t *rank);
    OrtStatus *(*GetDimensions)(const OrtTensorTypeAndShapeInfo *, int64_t *shape, size_t rank);
    void *skip_63_to_64[2];
    OrtStatus *(*GetTensorTypeAndShape)(const OrtValue *, OrtTensorTypeAndShapeInfo **);
    void *skip_66_to_87[22];
    OrtStatus *(*KernelContext_GetInputCount)(const OrtKernelContext *, size_t *count);
    void *skip_89[1];
    OrtStatus *(*KernelContext_GetInput)(const OrtKernelContext *, size_t index, const OrtValue **);
    OrtStatus *(*KernelContext_GetOutput)(OrtKernelContext *, size_t index, const int64_t *shape,
                                          size_t rank, OrtValue **);
    void *skip_92_to_98[7];
    void (*ReleaseTensorTypeAndShapeInfo)(OrtTensorTypeAndShapeInfo *);
    void *skip_100_to_273[174];
    OrtStatus *(*KernelContext_ParallelFor)(const OrtKernelContext *, void (*task)(void *, size_t),
                                            size_t n_tasks, size_t n_batches, void *argument);
} Api;

/* ONNX Runtime reads only the fields that existed in `version`. */
typedef struct {
    uint32_t version;
    void *CreateKernel; /* The V2 functions replace this one and KernelCompute. */
    const char *(*GetName)(const OrtCustomOp *);
    const char *(*GetExecutionProviderType)(const OrtCustomOp *);
    unsigned (*GetInputType)(const OrtCustomOp *, size_t index);
    size_t (*GetInputTypeCount)(const OrtCustomOp *);
    unsigned (*GetOutputType)(const OrtCustomOp *, size_t index);
    size_t (*GetOutputTypeCount)(const OrtCustomOp *);
    void *KernelCompute;
    void (*KernelDestroy)(void *kernel);
    unsigned (*GetInputCharacteristic)(const OrtCustomOp *, size_t index);
    unsigned (*GetOutputCharacteristic)(const OrtCustomOp *, size_t index);
    int (*GetInputMemoryType)(const OrtCustomOp *, size_t index);
    void *for_variadic_arguments[4];
    OrtStatus *(*CreateKernelV2)(const OrtCustomOp *, const OrtApi *, const OrtKernelInfo *,
                                 void **kernel);
    OrtStatus *(*KernelComputeV2)(void *kernel, OrtKernelContext *);
} CustomOp;

enum { CUSTOM_OP_VERSION = 16 };
