// tool-decode DEVICE MODEL_FOLDER TOKENS_FILE ARMS f32|bf16 N: for `ref` and each arm, prefills N tokens and steps
// through the others. Writes the f32 logits of each step to stdout, and fails if a step after the first allocates.
#include "pass/decoder.h"
#include "tests/tools/subject.h"

static int allocations;

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names
#define COUNT_CALLS(name, parameters, arguments)                                                                       \
    void *__real_##name parameters;                                                                                    \
    void *__wrap_##name parameters {                                                                                   \
        g_atomic_int_inc(&allocations);                                                                                \
        return __real_##name arguments;                                                                                \
    }
COUNT_CALLS(g_malloc, (size_t a), (a))
COUNT_CALLS(g_malloc0, (size_t a), (a))
COUNT_CALLS(g_malloc_n, (size_t a, size_t b), (a, b))
COUNT_CALLS(g_malloc0_n, (size_t a, size_t b), (a, b))
COUNT_CALLS(aligned_alloc, (size_t a, size_t b), (a, b))
// NOLINTEND(bugprone-reserved-identifier)

// Another sequence comes first, of which nothing may be left.
static bool decode_arm(const Subject *subject, Engine *engine, const Arm *arm, GError **error) {
    int64_t prefilled = g_ascii_strtoll(subject->rest[1], NULL, 10);
    g_autoptr(Decoder) decoder = decoder_new(engine, arm, subject->count, error);
    if (!decoder || !decoder_prefill(decoder, subject->tokens + 1, 2, error) || !decoder_step(decoder, 5, error) ||
        !decoder_prefill(decoder, subject->tokens, prefilled, error))
        return false;
    int before = allocations;
    for (int64_t position = prefilled; position < subject->count; position++) {
        if (!decoder_step(decoder, subject->tokens[position], error))
            return false;
        fwrite(decoder_logits(decoder), sizeof(float), subject->model->config.vocabulary, stdout);
    }
    return (before > 0 && allocations == before) ||
           fail_run(error, "%d allocations before the steps, and %d after", before, allocations);
}

static bool decode(const Subject *subject, GError **error) {
    NumberType type = g_str_equal(subject->rest[0], "f32") ? TYPE_F32 : TYPE_BF16;
    g_autoptr(Engine) engine = engine_open(subject->device, subject->model, type, SIZE_MAX / 4, false);
    for (guint i = 0; i < subject->arms->len; i++)
        if (!decode_arm(subject, engine, subject->arms->pdata[i], error))
            return false;
    return true;
}

int main(int argc, char **argv) {
    return argc == 7 ? subject_main(argv, decode) : EXIT_BAD_INPUT;
}
