/* Run one instruction set's kernels on cases from the standard input, as `test_instruction_sets.py`
 * writes them. Every array is allocated at its exact size, so that the sanitizers see any overrun. */
#include <stdio.h>

#include "kernels.c"

static void *allocated[32];
static int n_allocated;

static void *allocate(int64_t n_bytes) { return allocated[n_allocated++] = malloc((size_t)n_bytes); }

/* An array is its size and then its bytes. An empty one stands for NULL. */
static void *read_array(void) {
    int64_t n_bytes;
    if (fread(&n_bytes, sizeof n_bytes, 1, stdin) != 1) exit(0);
    void *array = n_bytes ? allocate(n_bytes) : NULL;
    if (array && fread(array, (size_t)n_bytes, 1, stdin) != 1) exit(1);
    return array;
}

/* The tasks run backwards, since their order must not matter. */
static void run_tasks(void (*task)(void *, size_t), size_t count, void *argument) {
    while (count--) task(argument, count);
}

static void run_linear(const int64_t *n) {
    Matrix header = {n[0], n[1], n[2], n[9], n[3], n[4], {0}};
    Matrix *matrix = memcpy(allocate(matrix_bytes(&header)), &header, sizeof header);
    Unpacked source = {.weights = read_array(), .input_stride = n[5], .output_stride = n[6]};
    source.weight_mean = read_array();
    source.weight_scales = read_array();
    source.input_mean = read_array();
    source.input_gain = read_array();
    source.bias = read_array();
    KERNELS.pack(matrix, &source);

    Linear linear = {.matrix = matrix, .n_rows = n[7], .activation = n[8], .x = read_array()};
    linear.multiplier = read_array();
    linear.residual = read_array();
    linear.quantized = allocate(quantized_bytes(&linear));
    linear.y = allocate(4 * n[7] * n[2]);
    run_tasks(KERNELS.quantize, count_quantize_tasks(&linear), &linear);
    run_tasks(KERNELS.multiply, count_multiply_tasks(&linear), &linear);
    fwrite(linear.y, 4, (size_t)(n[7] * n[2]), stdout);
}

static void run_attention(const int64_t *n) {
    const float *factors = read_array();
    Attention a = {.n_sequences = n[0], .length = n[1], .n_heads = n[2], .n_key_heads = n[3],
                   .width = n[4], .window = n[5], .scale = factors[0], .cap = factors[1]};
    a.query = read_array();
    a.key = read_array();
    a.value = read_array();
    a.ends = read_array();
    a.positions = read_array();
    a.y = allocate(4 * n[0] * n[1] * n[2] * n[4]);
    run_tasks(KERNELS.attend, count_attention_tasks(&a), &a);
    fwrite(a.y, 4, (size_t)(n[0] * n[1] * n[2] * n[4]), stdout);
}

/* The results are written as floats: those for the targets, and then those for the rows. */
static void run_softmax(const int64_t *n) {
    int64_t n_rows = n[0], n_targets = n[2];
    Softmax s = {.n_logits = n[1], .logits = read_array()};
    s.first_targets = read_array();
    s.targets = read_array();
    s.classes = read_array();
    s.n_powers = n[3];
    s.powers = read_array();
    s.top_ids = allocate(8 * n_rows);
    float **outputs[] = {&s.log_probs, &s.n_above,     &s.top_logits, &s.top_log_probs,
                         &s.entropy,   &s.class_probs, &s.tempered};
    int64_t sizes[] = {n_targets, n_targets, n_rows, n_rows, n_rows, 2 * n_rows, n_targets * n[3]};
    for (int i = 0; i < 7; i++) *outputs[i] = allocate(4 * sizes[i]);
    run_tasks(KERNELS.reduce, (size_t)n_rows, &s);
    for (int i = 0; i < 7; i++) fwrite(*outputs[i], 4, (size_t)sizes[i], stdout);
    for (int64_t row = 0; row < n_rows; row++) fwrite(&(float){(float)s.top_ids[row]}, 4, 1, stdout);
}

int main(void) {
    void (*const runs[])(const int64_t *) = {run_linear, run_attention, run_softmax};
    for (;;) {
        const int64_t *numbers = read_array();
        runs[numbers[0]](numbers + 1);
        fflush(stdout);
        while (n_allocated) free(allocated[--n_allocated]);
    }
}
