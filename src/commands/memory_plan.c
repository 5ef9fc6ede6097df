#include "commands/memory_plan.h"

#include "base/log.h"
#include "commands/host_plan.h"
#include "commands/precision.h"
#include "pass/decoder.h"
#include "pass/memory.h"

static int64_t longest_sample(const Samples *samples) {
    Batch all = samples_batch(samples, 0, samples_count(samples));
    int64_t longest = 0;
    for (int64_t sample = 0; sample < all.count; sample++)
        longest = MAX(longest, batch_length(all, sample));
    return longest;
}

static Workload workload_of(const Run *run, const Engine *engine) {
    const Samples *sets = run->inputs.sets;
    if (run->is_one_pass)
        return (Workload){.window = {.context = longest_sample(&sets[SET_SCORED])},
                          .arms = arms_in(run->arms),
                          .held_bytes = run->held_bytes};
    Set longest = longest_sample(&sets[SET_LONG]) > longest_sample(&sets[SET_SCORED]) ? SET_LONG : SET_SCORED;
    return (Workload){
        .window = window_of(&sets[longest], 0, run_scored(run, longest)),
        .arms = arms_in(run->arms),
        .held_bytes =
            run->cached_tokens ? decoder_bytes(engine, run->arms->pdata[run->arms->len - 1], run->cached_tokens) : 0,
        .probe = precision_probe(run),
        .fit_rows = run->fits ? longest_sample(&sets[SET_FIT]) : 0,
        .fits_backwards = run->needs_backward};
}

static char *size_text(size_t bytes) {
    return g_format_size_full(bytes, G_FORMAT_SIZE_IEC_UNITS);
}

static bool refuse(const Run *run, const Engine *engine, MemoryPlan plan, const char *cure, GError **error) {
    Window window = workload_of(run, engine).window;
    g_autofree char *weights = size_text(plan.weight_bytes), *activations = size_text(plan.activation_bytes),
                    *memory = size_text(engine->memory);
    return fail_input(error,
                      "windows of %" G_GINT64_FORMAT " tokens do not fit in %s: even one layer and one arm at a time "
                      "need %s of weights and %s of activations, and a rank has %s of %s; %s",
                      window.scored ? window_length(window.context, window.scored) : window.context,
                      type_name(engine->type), weights, activations, memory, engine->device->name, cure);
}

static bool refuse_on_host(const Run *run, HostPlan host, GError **error) {
    g_autofree char *all = size_text(host.all), *samples = size_text(host.samples), *inputs = size_text(host.inputs),
                    *memory = size_text(run->binding.host_memory);
    g_autofree char *parts = g_strdup_printf(" (%s of samples, %s of layer inputs)", samples, inputs);
    return fail_input(error,
                      "beside weights and activations, a rank needs %s of host memory%s and has %s; give the job more "
                      "or a node fewer ranks%s",
                      all, host.samples ? parts : "", memory, host.inputs ? ", or pass --scratch" : "");
}

static char *describe_keeping(const Engine *engine) {
    if (engine_is_resident(engine))
        return engine->sharers > 1 ? g_strdup_printf("all, shared by %d ranks", engine->sharers) : g_strdup("all");
    if (engine->keeping == KEEP_ONE)
        return g_strdup("one layer at a time");
    g_autofree char *fixed =
        g_strdup_printf("%d of %d layers, and ", engine->fixed_layers, engine->model->config.layers);
    return g_strconcat(engine->fixed_layers ? fixed : "", "one layer while the next is read", NULL);
}

static void announce(const Run *run, const Engine *engine, MemoryPlan plan, HostPlan host) {
    g_autofree char *weights = size_text(plan.weight_bytes), *activations = size_text(plan.activation_bytes),
                    *memory = size_text(engine->memory), *on_host = size_text(host.all);
    g_autofree char *arms = g_strdup_printf("%d of %u arms together, ", plan.arms_together, run->arms->len);
    g_autofree char *kept = describe_keeping(engine);
    log_say("Memory plan in %s, of %s a rank: %s of weights (%s), %s of activations (%schunks of %d rows); %s more on "
            "the host.",
            type_name(engine->type), memory, weights, kept, activations, run->is_one_pass ? "" : arms,
            (int)engine->chunk_rows, on_host);
}

// A CPU's weights and activations get what the rest leaves of the host's memory.
static bool fit(MemoryPlan *plan, HostPlan *host, const Run *run, Engine *engine, const char *cure, GError **error) {
    Workload workload = workload_of(run, engine);
    *host = host_plan(run, engine, workload.fit_rows);
    if (host->all > run->binding.host_memory)
        return refuse_on_host(run, *host, error);
    size_t left = engine->device->is_gpu ? SIZE_MAX : run->binding.host_memory - host->all;
    engine_set_memory(engine, MIN(engine->memory, left), run->binding.weight_sharers);
    *plan = memory_plan(engine, &workload);
    return plan->fits || refuse(run, engine, *plan, cure, error);
}

bool memory_plan_apply(Run *run, Engine *engine, GError **error) {
    MemoryPlan plan = {0};
    HostPlan host;
    if (!fit(&plan, &host, run, engine,
             run->cached_tokens ? "that counts the cache, so lower --max-tokens or take a smaller --arm"
                                : "shorten them, or give a rank more",
             error))
        return false;
    if (json_object_get(run->memory_plans, type_name(engine->type)))
        return true;
    announce(run, engine, plan, host);
    json_object_set_new(run->memory_plans, type_name(engine->type),
                        json_pack("{sI sI sI sb sb si sI}", "weight_bytes", (json_int_t)plan.weight_bytes,
                                  "activation_bytes", (json_int_t)plan.activation_bytes, "host_bytes",
                                  (json_int_t)host.all, "resident", engine_is_resident(engine), "reads_ahead",
                                  engine->keeping != KEEP_ONE, "arms_together", plan.arms_together, "chunk_rows",
                                  (json_int_t)engine->chunk_rows));
    return true;
}

bool memory_plan_check_f32(const Run *run, GError **error) {
    g_autoptr(Engine) engine =
        engine_open(run->binding.device, run->model, TYPE_F32, run->binding.memory, run->needs_backward);
    g_autofree char *cure = g_strdup_printf("--precision auto needs f32 for arms near the rounding floor, so shorten "
                                            "them, give a rank more, or pass --precision %s",
                                            type_name(run->engine->type));
    return fit(&(MemoryPlan){0}, &(HostPlan){0}, run, engine, cure, error);
}
