#include "commands/dictionaries.h"

#include "analysis/scales.h"
#include "base/log.h"
#include "cache/tensor_file.h"
#include "cluster/tasks.h"
#include "commands/precision.h"
#include "pass/survey.h"

enum { FIT_TOKENS_MIN = 256 };

typedef struct {
    Run *run;
    GArray *formats; // that need scales
    float *scales;   // [side of a cached layer][format][SCALES_MAX]
    Pass *pass;
    Matrix host_vectors;
} Work;

static float *scales_at(const Work *work, int side_number, int format) {
    return work->scales + ((size_t)side_number * work->formats->len + format) * SCALES_MAX;
}

static void fit_layer(void *context, int layer) {
    const Work *work = context;
    const Pass *pass = work->pass;
    for (Side side = 0; side < SIDE_COUNT; side++) {
        Matrix vectors = pass_side_scratch(pass, work->host_vectors, side);
        pass->device->ops.download(pass->device, vectors.data, pass->now.exact[side].data, matrix_bytes(vectors));
        scales_fit(scales_at(work, side_number(pass->config, layer, side), 0), (const Format *)work->formats->data,
                   (int)work->formats->len, vectors, pass->config->head_size);
    }
}

static size_t scale_count(const Work *work) {
    return (size_t)side_count(&work->run->inputs.config) * work->formats->len * SCALES_MAX;
}

static bool fit_task(void *result, [[maybe_unused]] int task, void *context, GError **error) {
    Work work = *(Work *)context;
    g_auto(Pass) pass = pass_start(work.run->engine, samples_batch(&work.run->inputs.sets[SET_FIT], 0, 1), false);
    work.scales = result;
    work.pass = &pass;
    work.host_vectors = pass.now.exact[SIDE_VALUES];
    work.host_vectors.data = arena_on_host(&pass.arena, matrix_bytes(work.host_vectors));
    return survey_layers(&pass, fit_layer, &work, (Findings){tasks_key(), result, scale_count(&work) * sizeof(float)},
                         error);
}

static float *fit_all(Work *work, GError **error) {
    size_t count = scale_count(work);
    g_autofree float *scales = tasks_run(&(Phase){"dictionaries", 1, count * sizeof *scales, fit_task, work}, error);
    for (size_t i = 0; scales && i < count; i++)
        if (!isfinite(scales[i]))
            return precision_retreat(work->run, "the keys and values of the fit text", error) ? fit_all(work, error)
                                                                                              : NULL;
    return g_steal_pointer(&scales);
}

static bool check_fit_text(const Run *run, Format format, GError **error) {
    const Options *options = run->options;
    int found = (int)run->inputs.sets[SET_FIT].tokens->len;
    int64_t wanted = splits_fit_length(options, &run->inputs.config), needed = MIN(wanted, FIT_TOKENS_MIN);
    g_autofree char *name = format_name(format);
    if (found < needed)
        return fail_input(error, "too little text to fit %s on: %d tokens needed, %d found %s", name, (int)needed,
                          found, options->fit_text ? "in --fit-text" : "outside the scored windows; give --fit-text");
    if (found < options->fit_length)
        log_say("Scales are fitted on %d tokens, not %d, as %s.", found, options->fit_length,
                found < wanted ? "the text has no more" : "the model was trained for no more");
    return true;
}

// A dictionary is saved whole: its magnitudes with both signs, in rising order.
static void save(TensorFile *file, Format format, Cell cell, const float *scales) {
    float values[2 * SCALES_MAX];
    int count = format_scale_count(format), negatives = format.kind == FORMAT_DICTIONARY ? count : 0;
    for (int i = 0; i < negatives + count; i++)
        values[i] = i < negatives ? -scales[negatives - 1 - i] : scales[i - negatives];
    g_autofree char *name = format_name(format),
                    *key = g_strdup_printf("%s.layers.%d.%s", name, cell.layer, side_letter(cell.side));
    tensor_file_add(file, key, matrix_dense(values, TYPE_F32, 1, negatives + count));
}

static void equip(Arm *arm, const Work *work, TensorFile *file) {
    for (int number = 0; number < cell_count(arm->config); number++) {
        Format format = arm->formats[number];
        Cell cell = cell_at(arm->config, number);
        if (cell.head > 0 || !format_scale_count(format))
            continue;
        int side = side_number(arm->config, cell.layer, cell.side);
        if (!arm->scales)
            arm->scales = g_new0(float, side_count(arm->config) * SCALES_MAX);
        memcpy(arm->scales + side * SCALES_MAX, scales_at(work, side, format_list_add(work->formats, format)),
               SCALES_MAX * sizeof(float));
        save(file, format, cell, arm->scales + side * SCALES_MAX);
    }
}

bool dictionaries_fit(GPtrArray *arms, Run *run, Results *results, GError **error) {
    g_autoptr(GArray) formats = g_array_new(FALSE, FALSE, sizeof(Format));
    for (guint i = 0; i < arms->len; i++)
        for (int cell = 0; cell < cell_count(&run->inputs.config); cell++)
            if (format_scale_count(((Arm *)arms->pdata[i])->formats[cell]))
                format_list_add(formats, ((Arm *)arms->pdata[i])->formats[cell]);
    if (formats->len == 0)
        return true;
    if (!check_fit_text(run, g_array_index(formats, Format, 0), error) || !precision_use(run, run->precision, error))
        return false;
    Work work = {.run = run, .formats = formats};
    g_autofree float *scales = work.scales = fit_all(&work, error);
    if (!scales)
        return false;
    TensorFile file = tensor_file_new();
    for (guint i = 0; i < arms->len; i++)
        equip(arms->pdata[i], &work, &file);
    results_add_file(results, "dictionaries.safetensors", tensor_file_finish(&file));
    json_object_set_new(results->summary, "fit_tokens", json_integer(run->inputs.sets[SET_FIT].tokens->len));
    return true;
}
