#include "tests/fuzz/targets.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>
#include <zip.h>

#include "analysis/reservoir.h"
#include "base/file.h"
#include "cache/arm_list.h"
#include "cache/plan.h"
#include "job/job_file.h"
#include "model/checkpoint.h"
#include "output/npz_folder.h"
#include "output/npz_report.h"
#include "pass/bookmark.h"
#include "text/tokenizer.h"

// Never truncates: some file systems then wait for the disk.
static void put(const char *path, GBytes *content) {
    unlink(path);
    size_t size;
    const char *data = g_bytes_get_data(content, &size);
    g_assert(g_file_set_contents_full(path, size ? data : "", (gssize)size, G_FILE_SET_CONTENTS_NONE, 0666, NULL));
}

static bool starts_with(GBytes *input, const char *start) {
    return g_bytes_get_size(input) >= strlen(start) && memcmp(g_bytes_get_data(input, NULL), start, strlen(start)) == 0;
}

static char *text_of(GBytes *input) {
    return g_bytes_get_size(input) ? g_strndup(g_bytes_get_data(input, NULL), g_bytes_get_size(input)) : g_strdup("");
}

static const char zeros[4096];

// An input that is no archive becomes the first member of one, so that mutants get past the directory and its
// checksums.
static void put_archive(const char *path, GBytes *input, const char *first, const char *second) {
    if (starts_with(input, "PK")) {
        put(path, input);
        return;
    }
    unlink(path);
    zip_t *archive = zip_open(path, ZIP_CREATE, NULL);
    zip_file_add(archive, first, zip_source_buffer(archive, g_bytes_get_data(input, NULL), g_bytes_get_size(input), 0),
                 0);
    zip_file_add(archive, second, zip_source_buffer(archive, zeros, sizeof zeros, 0), 0);
    for (int member = 0; member < 2; member++)
        zip_set_file_compression(archive, member, ZIP_CM_STORE, 0);
    g_assert(zip_close(archive) == 0);
}

static void read_tensor(const Checkpoint *checkpoint, const char *name) {
    json_t *shape = checkpoint_shape_of(checkpoint, name);
    // kvcal asks only for shapes that a config.json implies.
    bool is_implied = json_is_array(shape) && json_array_size(shape) <= 3;
    for (size_t i = 0; i < json_array_size(shape); i++)
        is_implied &= (uint64_t)json_integer_value(json_array_get(shape, i)) - 1 < 1 << 20;
    Matrix view;
    if (is_implied && checkpoint_shaped_tensor(checkpoint, &view, name, shape, NULL))
        for (int64_t i = 0; i < view.rows * view.cols; i++)
            *(volatile float *)&(float){0} = number_load(view.data, view.type, i);
}

static bool read_checkpoint(const char *path, GError **error) {
    g_autoptr(Checkpoint) checkpoint = checkpoint_open(path, error);
    g_autoptr(json_t) shards = checkpoint ? checkpoint_shards(checkpoint) : NULL;
    const char *shard, *name;
    json_t *tensors, *tensor;
    json_object_foreach(shards, shard, tensors)
        json_object_foreach(tensors, name, tensor) {
            g_assert(!g_str_has_suffix(shard, "outside.safetensors"));
            read_tensor(checkpoint, name);
        }
    return checkpoint != NULL;
}

// A bare header gets its size and some data.
static bool run_safetensors(GBytes *input, GError **error) {
    GByteArray *file = g_bytes_unref_to_array(g_bytes_ref(input));
    if (starts_with(input, "{")) {
        g_byte_array_prepend(file, (const uint8_t *)&(uint64_t){GUINT64_TO_LE(file->len)}, sizeof(uint64_t));
        g_byte_array_append(file, (const uint8_t *)zeros, sizeof zeros);
    }
    g_autoptr(GBytes) bytes = g_byte_array_free_to_bytes(file);
    put("model.safetensors", bytes);
    return read_checkpoint("model.safetensors", error);
}

// The caller supplies the shards. None named outside.safetensors lies in the model's folder.
static bool run_index(GBytes *input, GError **error) {
    g_assert(file_make_folder("model", NULL));
    put("model/model.safetensors.index.json", input);
    return read_checkpoint("model", error);
}

static bool run_torch(GBytes *input, GError **error) {
    put_archive("model.pt", input, "archive/data.pkl", "archive/data/0");
    bool is_read = read_checkpoint("model.pt", error);
    if (is_read)
        config_read(&(ModelConfig){0}, "model.pt", NULL, NULL);
    return is_read;
}

static bool read_tokenizer(const char *path, GBytes *input, GError **error) {
    static const char text[] =
        " It's 12,345 a\u0301\u0323 \uFB01 \u8A9E\r\n\t <s>aaa aa</s>  <new> \U0001F469\0the end";
    put(path, input);
    g_autoptr(Tokenizer) tokenizer = tokenizer_open(path, error);
    g_autoptr(GArray) ids = tokenizer ? tokenizer_encode(tokenizer, text, sizeof text - 1, true, error) : NULL;
    if (!ids)
        return false;
    for (guint i = 0; i < ids->len; i++)
        g_assert(tokenizer_token(tokenizer, g_array_index(ids, int32_t, i)).data);
    for (int32_t id = -1; id < 40; id++)
        g_array_append_val(ids, id);
    g_autoptr(GString) decoded = tokenizer_decode(tokenizer, (const int32_t *)ids->data, ids->len);
    g_assert(utf8_is_valid(span_of(decoded)));
    return true;
}

static bool run_tokenizer(GBytes *input, GError **error) {
    return read_tokenizer("tokenizer.json", input, error);
}

static bool run_sentencepiece(GBytes *input, GError **error) {
    return read_tokenizer("tokenizer.model", input, error);
}

static bool run_tiktoken(GBytes *input, GError **error) {
    return read_tokenizer("cl100k_base.tiktoken", input, error);
}

static void check_arm(const Arm *arm) {
    g_autofree char *obstacle = arm_obstacle(arm);
    for (int64_t length = 1; !obstacle && length < 1 << 25; length *= 61)
        g_assert(arm_bytes(arm, length) > 0 && arm_bits(arm, length) >= 1);
}

static bool run_config(GBytes *input, GError **error) {
    put("config.json", input);
    ModelConfig config;
    if (!config_read(&config, "config.json", NULL, error))
        return false;
    g_autoptr(Arm) arm = arm_parse("mm4+sinks4+recent32", &config, NULL);
    check_arm(arm);
    g_assert(isfinite(config.norm_epsilon + config.attention_scale + config.embedding_scale + config.logit_scale));
    for (int pair = 0; pair < config.rotary.size / 2; pair++)
        g_assert(isfinite(config.rotary.frequencies[pair] * config.rotary.amplitude));
    return true;
}

// Two cached layers with one between them, the last one sliding.
static const ModelConfig *small_model(void) {
    static ModelConfig config = {.heads = 4, .kv_heads = 2, .head_size = 64};
    while (config.layers < 3)
        config_add_layer(&config, config.layers != 1, config.layers == 2 ? 100 : 0);
    return &config;
}

static bool run_arms(GBytes *input, GError **error) {
    g_autofree char *text = text_of(input);
    g_autoptr(GArray) formats = format_list_parse(text, NULL);
    for (guint i = 0; formats && i < formats->len; i++) {
        Format format = g_array_index(formats, Format, i), named;
        g_autofree char *name = format_name(format);
        g_assert(format_parse(&named, name, NULL) && format_equal(named, format));
    }
    g_autoptr(GPtrArray) arms = arm_list_parse_for_sizes(text, small_model(), error);
    for (guint i = 0; arms && i < arms->len; i++)
        check_arm(arms->pdata[i]);
    return arms != NULL;
}

// The caller supplies plan.safetensors. What is read can be written and read again.
static bool run_plan(GBytes *input, GError **error) {
    put("plan.json", input);
    g_autoptr(Arm) arm = arm_parse("plan:.", small_model(), error);
    if (!arm)
        return false;
    check_arm(arm);
    g_autoptr(json_t) plan = plan_to_json(arm);
    char *text = json_file_text(plan);
    g_autoptr(GBytes) written = g_bytes_new_take(text, strlen(text));
    put("plan.json", written);
    g_autoptr(Arm) again = arm_parse("plan:.", small_model(), NULL);
    g_assert(again && arm_bytes(again, 1000) == arm_bytes(arm, 1000));
    return true;
}

// The input is a bookmark whose notes are samples. It is offered as it is, and then with the right checksum.
static bool run_journal(GBytes *input, GError **error) {
    enum { KEY = 1, LAYERS = 3, SIZE = 8 };
    static bool is_open;
    if (!is_open)
        journal_open(".", INFINITY);
    is_open = true;
    float residual[2][SIZE];
    Bookmark mark = {KEY, NULL, {matrix_dense(residual, TYPE_F32, 2, SIZE)}, LAYERS};
    put("0000000000000001", input);
    g_assert(!journal_get(KEY));

    GByteArray *file = g_bytes_unref_to_array(g_bytes_ref(input));
    uint64_t checksum = XXH3_64bits_withSeed(file->data, file->len, KEY);
    g_autoptr(GBytes) sound =
        g_byte_array_free_to_bytes(g_byte_array_append(file, (uint8_t *)&checksum, sizeof checksum));
    put("0000000000000001", sound);
    g_autoptr(GBytes) record = journal_get(KEY), notes = NULL;
    g_assert(g_bytes_equal(record, input));
    int64_t step = bookmark_load(mark, &notes).step;
    if (!step)
        return fail_input(error, "there is no bookmark");
    g_assert(step > 0 && step <= LAYERS);
    // On the heap, where the sanitizer knows their end.
    g_autofree void *records = g_memdup2(g_bytes_get_data(notes, NULL), g_bytes_get_size(notes));
    Reservoir reservoir = reservoir_new(SIZE, 3);
    reservoir_merge(&reservoir, records, g_bytes_get_size(notes));
    g_auto(CellSample) sample = reservoir_sample(&reservoir);
    for (int64_t row = 0; row < sample.vectors.rows; row++)
        g_assert(sample.windows[row] >= 0 && sample.positions[row] >= 0);
    reservoir_clear(&reservoir);
    return true;
}

static bool run_npz(GBytes *input, GError **error) {
    put_archive(ATTENTION_NPZ, input, "layer_0.npy", "layer_1.npy");
    put_archive(TOKENS_NPZ, input, "input_ids.npy", "attention_mask.npy");
    return npz_report_print(".", error);
}

static bool run_job(GBytes *input, GError **error) {
    put("job.yaml", input);
    g_autoptr(GHashTable) values = g_hash_table_new_full(NULL, NULL, NULL, g_free);
    g_autofree char *command = NULL;
    return job_file_read(values, &command, "job.yaml", error);
}

static const struct {
    const char *name;
    bool (*run)(GBytes *input, GError **error);
} targets[] = {{"safetensors", run_safetensors},
               {"index", run_index},
               {"torch", run_torch},
               {"tokenizer", run_tokenizer},
               {"sentencepiece", run_sentencepiece},
               {"tiktoken", run_tiktoken},
               {"config", run_config},
               {"arms", run_arms},
               {"plan", run_plan},
               {"journal", run_journal},
               {"npz", run_npz},
               {"job", run_job}};

bool target_run(GBytes *input, GError **error) {
    g_log_set_always_fatal(G_LOG_LEVEL_CRITICAL | G_LOG_LEVEL_WARNING); // such as an error that is set twice
    size_t index = 0;
    while (index < G_N_ELEMENTS(targets) && g_strcmp0(g_getenv("FUZZ_TARGET"), targets[index].name) != 0)
        index++;
    if (index == G_N_ELEMENTS(targets))
        g_error("FUZZ_TARGET names no target");
    bool is_taken = targets[index].run(input, error);
    g_assert(is_taken ? !*error : *error && (*error)->code == EXIT_BAD_INPUT && !strchr((*error)->message, '\n'));
    return is_taken;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    g_autoptr(GBytes) input = g_bytes_new_static(data, size);
    g_autoptr(GError) error = NULL;
    target_run(input, &error);
    return 0;
}
