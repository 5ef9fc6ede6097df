#include "pass/continuation.h"

#include "journal/stop.h"
#include "pass/decoder.h"

// Groups do not follow from the memory, so that no number can depend on it.
enum { GROUP_PROMPTS = 32, GROUP_POSITIONS = 8192 };

typedef struct {
    const Continuation *wanted;
    int32_t *tokens;
} Runner;

// -1 if a logit is not finite.
static int32_t draw(const Continuation *wanted, const float *logits, int vocabulary, int step) {
    g_autoptr(Sampler) sampler = sampler_new(wanted->sampling, vocabulary);
    return sampler_draw(sampler, logits, wanted->number, wanted->length + step);
}

static bool run_group(Decoder *decoder, const ModelConfig *config, Runner *runners, int count, GError **error) {
    int32_t drawn[GROUP_PROMPTS];
    for (int step = 0;; step++) {
#pragma omp parallel for
        for (int i = 0; i < count; i++)
            drawn[i] = draw(runners[i].wanted, decoder_logits_of(decoder, i), config->vocabulary, step);
        for (int i = count - 1; i >= 0; i--) {
            if (drawn[i] < 0)
                return fail_input(error, "the logits are not finite after prompt %d", runners[i].wanted->number + 1);
            bool ends = config_ends_text(config, drawn[i]);
            runners[i].tokens[step] = ends ? -1 : drawn[i];
            if (ends || step + 1 == runners[i].wanted->max_tokens) {
                decoder_drop(decoder, i);
                runners[i] = runners[--count];
                drawn[i] = drawn[count];
            }
        }
        if (!count)
            return true;
        if (!stop_check(error) || !decoder_step_many(decoder, drawn, error))
            return false;
    }
}

bool continuations_draw(int32_t *tokens, int stride, Engine *engine, const Arm *arm, const Continuation *wanted,
                        int count, GError **error) {
    memset(tokens, -1, (size_t)count * stride * sizeof *tokens);
    for (int next = 0; next < count;) {
        g_auto(Samples) prompts = samples_new();
        Runner runners[GROUP_PROMPTS];
        int64_t capacity = 0;
        int size = 0;
        for (; next < count && size < GROUP_PROMPTS; next++) {
            int64_t wider = MAX(capacity, continuation_positions(&wanted[next]));
            if (size && (size + 1) * wider > GROUP_POSITIONS)
                break;
            capacity = wider;
            runners[size++] = (Runner){&wanted[next], tokens + (size_t)next * stride};
            samples_add_windows(&prompts, wanted[next].prompt, 1, wanted[next].length, -1);
        }
        g_autoptr(Decoder) decoder = decoder_new_many(engine, arm, size, capacity, error);
        if (!decoder || !decoder_prefill_many(decoder, samples_batch(&prompts, 0, size), error) ||
            !run_group(decoder, &engine->model->config, runners, size, error))
            return false;
    }
    return true;
}
