/* It compiles only if our declarations of ONNX Runtime's interface agree with the real header. */
#include REAL_HEADER
#include "onnxruntime.h"

#define SAME_PLACE(ours, theirs, name) \
    _Static_assert(offsetof(ours, name) == offsetof(theirs, name), #name " has another place")
#define SAME(ours, theirs, name)                                                 \
    SAME_PLACE(ours, theirs, name);                                              \
    _Static_assert(__builtin_types_compatible_p(__typeof__(((ours *)0)->name),   \
                                                __typeof__(((theirs *)0)->name)), \
                   #name " has another type")
#define EQUAL(ours, theirs) _Static_assert((int)ours == (int)theirs, #ours " has another value")

SAME(ApiBase, OrtApiBase, GetApi);
#include "fields.h" /* The test lists each field of Api and CustomOp here. */

EQUAL(ERROR_FAIL, ORT_FAIL);
EQUAL(TENSOR_FLOAT, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT);
EQUAL(TENSOR_UINT8, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8);
EQUAL(TENSOR_INT64, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64);
EQUAL(ARGUMENT_REQUIRED, INPUT_OUTPUT_REQUIRED);
EQUAL(ARGUMENT_OPTIONAL, INPUT_OUTPUT_OPTIONAL);
EQUAL(MEMORY_DEFAULT, OrtMemTypeDefault);
_Static_assert(API_VERSION <= ORT_API_VERSION, "The header is older than our interface");
/* Version 17 added the next field, so nothing beyond ours is read. */
_Static_assert(sizeof(CustomOp) == offsetof(OrtCustomOp, InferOutputShapeFn), "CustomOp's size");
