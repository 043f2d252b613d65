/* The ONNX Runtime operators `Linear`, `Attention` and `Softmax` of the domain `fastcloze`.
 *
 * They check their tensors' shapes, and hand the kernels' tasks to the session's threads. Settings
 * come as small constant inputs, so a node has no state.
 */
#include "library.h"
#include "onnxruntime.h"

/* Return at once if a call to ONNX Runtime fails. */
#define TRY(call)                    \
    do {                             \
        OrtStatus *failure = (call); \
        if (failure) return failure; \
    } while (0)

enum { MAX_RANK = 4, MAX_ARGUMENTS = 8 };

typedef struct {
    void *data; /* NULL for an optional input that is absent. */
    size_t rank;
    int64_t shape[MAX_RANK], size;
} Tensor;

static const Api *api;

static OrtStatus *require(int condition, const char *complaint) {
    return condition ? NULL : api->CreateStatus(ERROR_FAIL, complaint);
}

static OrtStatus *read_shape(const OrtTensorTypeAndShapeInfo *info, Tensor *tensor) {
    TRY(api->GetDimensionsCount(info, &tensor->rank));
    TRY(require(tensor->rank >= 1 && tensor->rank <= MAX_RANK, "A tensor must have 1 to 4 axes"));
    TRY(api->GetDimensions(info, tensor->shape, tensor->rank));
    tensor->size = 1;
    for (size_t axis = 0; axis < tensor->rank; axis++) tensor->size *= tensor->shape[axis];
    return NULL;
}

static OrtStatus *read_input(const OrtKernelContext *context, size_t index, Tensor *tensor) {
    size_t n_given;
    const OrtValue *value = NULL;
    TRY(api->KernelContext_GetInputCount(context, &n_given));
    if (index < n_given) TRY(api->KernelContext_GetInput(context, index, &value));
    if (!value) return NULL;

    OrtTensorTypeAndShapeInfo *info;
    TRY(api->GetTensorTypeAndShape(value, &info));
    OrtStatus *status = read_shape(info, tensor);
    api->ReleaseTensorTypeAndShapeInfo(info);
    return status ? status : api->GetTensorMutableData((OrtValue *)value, &tensor->data);
}

static OrtStatus *allocate_output(OrtKernelContext *context, size_t index, Tensor *tensor) {
    OrtValue *value;
    TRY(api->KernelContext_GetOutput(context, index, tensor->shape, tensor->rank, &value));
    return api->GetTensorMutableData(value, &tensor->data);
}

static int64_t last_axis(const Tensor *tensor) { return tensor->shape[tensor->rank - 1]; }

static int is_absent_or_of_size(const Tensor *tensor, int64_t size) {
    return !tensor->data || tensor->size == size;
}

static OrtStatus *in_parallel(OrtKernelContext *context, void (*task)(void *, size_t), size_t count,
                              void *argument) {
    return api->KernelContext_ParallelFor(context, task, count, 0, argument);
}

/* The second output is the quantized x. Another layer that reads x, and quantizes it in the same
 * way, may take that as its last input, as the key's does from the query's. */
static OrtStatus *run_linear(OrtKernelContext *context, const Tensor *inputs) {
    const Tensor *x = inputs, *packed = inputs + 1, *activation = inputs + 2;
    const Tensor *multiplier = inputs + 3, *residual = inputs + 4, *given = inputs + 5;
    const Matrix *matrix = packed->data;
    TRY(require(packed->size >= (int64_t)sizeof *matrix && packed->size == matrix_bytes(matrix),
                "Linear's matrix is not a packed one"));
    int64_t n_rows = x->size / matrix->n_inputs, size = n_rows * matrix->n_outputs;
    TRY(require(last_axis(x) == matrix->n_inputs && activation->size == 1 &&
                    is_absent_or_of_size(multiplier, size) && is_absent_or_of_size(residual, size),
                "The shapes of Linear's inputs do not agree"));
    Linear linear = {.matrix = matrix,
                     .n_rows = n_rows,
                     .activation = *(const int64_t *)activation->data,
                     .x = x->data,
                     .multiplier = multiplier->data,
                     .residual = residual->data};
    TRY(require(is_absent_or_of_size(given, quantized_bytes(&linear)),
                "Linear's quantized input has the wrong size"));
    Tensor y = *x, quantized = {.rank = 1, .shape = {given->data ? 0 : quantized_bytes(&linear)}};
    y.shape[y.rank - 1] = matrix->n_outputs;
    TRY(allocate_output(context, 0, &y));
    TRY(allocate_output(context, 1, &quantized));
    linear.y = y.data;
    linear.quantized = given->data ? given->data : quantized.data;
    if (!given->data)
        TRY(in_parallel(context, kernels->quantize, count_quantize_tasks(&linear), &linear));
    return in_parallel(context, kernels->multiply, count_multiply_tasks(&linear), &linear);
}

/* `counts` holds the width of a head and the window, and `factors` the scale and the cap. */
static OrtStatus *run_attention(OrtKernelContext *context, const Tensor *inputs) {
    const Tensor *query = inputs, *key = inputs + 1, *value = inputs + 2;
    const Tensor *ends = inputs + 5, *positions = inputs + 6;
    TRY(require(query->rank == 3 && inputs[3].size == 2 && inputs[4].size == 2,
                "Attention takes [sequences, length, channels], two counts and two factors"));
    const int64_t *counts = inputs[3].data, width = counts[0];
    const float *factors = inputs[4].data;
    int64_t n_tokens = query->shape[0] * query->shape[1], key_width = last_axis(key);
    TRY(require(width > 0 && key_width > 0 && key_width % width == 0 &&
                    last_axis(query) % key_width == 0 && key->size == n_tokens * key_width &&
                    value->size == key->size && is_absent_or_of_size(ends, n_tokens) &&
                    is_absent_or_of_size(positions, n_tokens),
                "The shapes of Attention's inputs do not agree"));
    Tensor y = *query;
    TRY(allocate_output(context, 0, &y));
    Attention attention = {.n_sequences = query->shape[0],
                           .length = query->shape[1],
                           .n_heads = last_axis(query) / width,
                           .n_key_heads = key_width / width,
                           .width = width,
                           .query = query->data,
                           .key = key->data,
                           .value = value->data,
                           .ends = ends->data,
                           .positions = positions->data,
                           .window = counts[1],
                           .scale = factors[0],
                           .cap = factors[1],
                           .y = y.data};
    TRY(in_parallel(context, kernels->attend, count_attention_tasks(&attention), &attention));
    return require(!attention.is_out_of_memory, "Attention is out of memory");
}

static int has_sound_targets(const Softmax *s, int64_t n_rows, int64_t n_targets) {
    int is_sound = s->first_targets[0] == 0 && s->first_targets[n_rows] == n_targets;
    for (int64_t row = 0; row < n_rows; row++)
        is_sound &= s->first_targets[row] <= s->first_targets[row + 1];
    for (int64_t t = 0; t < n_targets; t++)
        is_sound &= s->targets[t] >= 0 && s->targets[t] < s->n_logits;
    return is_sound;
}

/* `classes` and `powers` may be empty. Unless `is_ranked` is 1, so is the output `n_above`. */
static OrtStatus *run_softmax(OrtKernelContext *context, const Tensor *inputs) {
    const Tensor *logits = inputs, *firsts = inputs + 1, *targets = inputs + 2;
    const Tensor *classes = inputs + 3, *is_ranked = inputs + 4, *powers = inputs + 5;
    int64_t n_rows = logits->shape[0], n_logits = last_axis(logits), n_targets = targets->size;
    Softmax s = {.n_logits = n_logits,
                 .logits = logits->data,
                 .first_targets = firsts->data,
                 .targets = targets->data,
                 .classes = classes->size ? classes->data : NULL,
                 .n_powers = powers->size,
                 .powers = powers->data};
    TRY(require(logits->rank == 2 && n_logits > 0 && n_logits % PADDING == 0 &&
                    firsts->size == n_rows + 1 && (!s.classes || classes->size == 2 * n_logits) &&
                    is_ranked->size == 1 && has_sound_targets(&s, n_rows, n_targets),
                "Softmax's inputs do not agree"));
    int64_t n_ranked = *(const int64_t *)is_ranked->data == 1 ? n_targets : 0;
    Tensor column = {.rank = 2, .shape = {n_rows, 1}};
    Tensor outputs[] = {{.rank = 1, .shape = {n_targets}}, {.rank = 1, .shape = {n_ranked}},
                        column, column, column,
                        {.rank = 1, .shape = {n_rows}}, {.rank = 2, .shape = {n_rows, 2}},
                        {.rank = 2, .shape = {n_targets, s.n_powers}}};
    for (size_t i = 0; i < sizeof outputs / sizeof *outputs; i++)
        TRY(allocate_output(context, i, outputs + i));
    s.log_probs = outputs[0].data;
    s.n_above = n_ranked ? outputs[1].data : NULL;
    s.top_ids = outputs[2].data;
    s.top_logits = outputs[3].data;
    s.top_log_probs = outputs[4].data;
    s.entropy = outputs[5].data;
    s.class_probs = outputs[6].data;
    s.tempered = outputs[7].data;
    return in_parallel(context, kernels->reduce, (size_t)n_rows, &s);
}

/* ONNX Runtime sees only the first field. The functions below answer its questions from the rest. */
typedef struct {
    CustomOp callbacks;
    const char *name;
    OrtStatus *(*run)(OrtKernelContext *context, const Tensor *inputs);
    size_t n_inputs, n_required, n_outputs;
    unsigned input_types[MAX_ARGUMENTS], output_types[MAX_ARGUMENTS];
} Operator;

static Operator operators[] = {
    {.name = "Linear",
     .run = run_linear,
     .n_inputs = 6,
     .n_required = 3,
     .n_outputs = 2,
     .input_types = {TENSOR_FLOAT, TENSOR_UINT8, TENSOR_INT64, TENSOR_FLOAT, TENSOR_FLOAT,
                     TENSOR_UINT8},
     .output_types = {TENSOR_FLOAT, TENSOR_UINT8}},
    {.name = "Attention",
     .run = run_attention,
     .n_inputs = 7,
     .n_required = 5,
     .n_outputs = 1,
     .input_types = {TENSOR_FLOAT, TENSOR_FLOAT, TENSOR_FLOAT, TENSOR_INT64, TENSOR_FLOAT,
                     TENSOR_INT64, TENSOR_INT64},
     .output_types = {TENSOR_FLOAT}},
    {.name = "Softmax",
     .run = run_softmax,
     .n_inputs = 6,
     .n_required = 6,
     .n_outputs = 8,
     .input_types = {TENSOR_FLOAT, TENSOR_INT64, TENSOR_INT64, TENSOR_FLOAT, TENSOR_INT64,
                     TENSOR_FLOAT},
     .output_types = {TENSOR_FLOAT, TENSOR_FLOAT, TENSOR_INT64, TENSOR_FLOAT, TENSOR_FLOAT,
                      TENSOR_FLOAT, TENSOR_FLOAT, TENSOR_FLOAT}},
};

static const Operator *ours(const OrtCustomOp *op) { return (const Operator *)op; }
static const char *name(const OrtCustomOp *op) { return ours(op)->name; }
static const char *provider(const OrtCustomOp *op) { return "CPUExecutionProvider"; }
static size_t n_inputs(const OrtCustomOp *op) { return ours(op)->n_inputs; }
static size_t n_outputs(const OrtCustomOp *op) { return ours(op)->n_outputs; }
static unsigned input_type(const OrtCustomOp *op, size_t i) { return ours(op)->input_types[i]; }
static unsigned output_type(const OrtCustomOp *op, size_t i) { return ours(op)->output_types[i]; }
static int memory_type(const OrtCustomOp *op, size_t i) { return MEMORY_DEFAULT; }
static unsigned output_need(const OrtCustomOp *op, size_t i) { return ARGUMENT_REQUIRED; }

static unsigned input_need(const OrtCustomOp *op, size_t i) {
    return i < ours(op)->n_required ? ARGUMENT_REQUIRED : ARGUMENT_OPTIONAL;
}

static OrtStatus *create(const OrtCustomOp *op, const OrtApi *same_api, const OrtKernelInfo *info,
                         void **kernel) {
    *kernel = (void *)op;
    return NULL;
}

static void destroy(void *kernel) {}

static OrtStatus *compute(void *kernel, OrtKernelContext *context) {
    const Operator *op = kernel;
    Tensor inputs[MAX_ARGUMENTS] = {{0}};
    for (size_t i = 0; i < op->n_inputs; i++) TRY(read_input(context, i, &inputs[i]));
    return op->run(context, inputs);
}

static const CustomOp callbacks = {
    .version = CUSTOM_OP_VERSION,
    .GetName = name,
    .GetExecutionProviderType = provider,
    .GetInputType = input_type,
    .GetInputTypeCount = n_inputs,
    .GetOutputType = output_type,
    .GetOutputTypeCount = n_outputs,
    .KernelDestroy = destroy,
    .GetInputCharacteristic = input_need,
    .GetOutputCharacteristic = output_need,
    .GetInputMemoryType = memory_type,
    .CreateKernelV2 = create,
    .KernelComputeV2 = compute,
};

/* ONNX Runtime calls this for each session. `__init__.py` lets only one thread in at a time. */
EXPORTED OrtStatus *RegisterCustomOps(OrtSessionOptions *options, const OrtApiBase *base) {
    static OrtCustomOpDomain *domain; /* It must outlive every session. */
    if (!domain) {
        api = (const Api *)((const ApiBase *)base)->GetApi(API_VERSION);
        TRY(api->CreateCustomOpDomain("fastcloze", &domain));
        for (size_t i = 0; i < sizeof operators / sizeof *operators; i++) {
            operators[i].callbacks = callbacks;
            TRY(api->CustomOpDomain_Add(domain, (const OrtCustomOp *)&operators[i]));
        }
    }
    return api->AddCustomOpDomain(options, domain);
}
