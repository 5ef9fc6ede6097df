#include "job/options.h"

#include <math.h>
#include <string.h>

#include "base/log.h"
#include "base/words.h"

enum { COUNT_MAX = 1 << 24, THREADS_MAX = 1024 };

const CommandInfo command_table[COMMAND_COUNT] = {
    [CALIBRATE] = {"calibrate", "[JOB.yaml]", "sweep layer x head x bits, allocate a budget, and verify the plan"},
    [EVALUATE] = {"evaluate", "[JOB.yaml]", "measure KL, top-1 agreement and perplexity of cache formats"},
    [ALLOCATE] = {"allocate", "DIR", "solve a finished sweep for another budget, without the model"},
    [EXPORT] = {"export", "DIR", "give a serving engine its flags, and a checkpoint with fp8 scales"},
    [EXTRACT] = {"extract", "[JOB.yaml]", "store every head's attention matrix, and the router logits"},
    [WEIGHTS] = {"weights", "[JOB.yaml]", "compare formats of the weights, and write a GGUF file of each"},
    [SIZE] = {"size", "[JOB.yaml]", "measure and project the bytes of a cache, from config.json alone"},
    [GENERATE] = {"generate", "[JOB.yaml]", "continue a prompt through a cache that is really packed"},
    [SHOW] = {"show", "DIR", "print a result folder"},
    [TOKENIZE] = {"tokenize", "[JOB.yaml]", "print a text's token ids, one a line"},
    [FETCH] = {"fetch", "[JOB.yaml]", "download a job's model and text, for nodes without internet"},
    [SELFTEST] = {"selftest", "", "check every op on this node's device against the plain CPU op"},
};

// `fetch` takes all of a job's flags, so that a command line can be repeated with it.
enum {
    FOR_CALIBRATE = 1 << CALIBRATE | 1 << FETCH,
    FOR_EVALUATE = 1 << EVALUATE | 1 << FETCH,
    FOR_EXTRACT = 1 << EXTRACT | 1 << FETCH,
    FOR_SIZE = 1 << SIZE | 1 << FETCH,
    FOR_SCORES = FOR_CALIBRATE | FOR_EVALUATE,
    FOR_WEIGHTS = 1 << WEIGHTS | 1 << FETCH,
    FOR_OPERANDS = FOR_SCORES | FOR_EXTRACT,
    FOR_RUNS = FOR_OPERANDS | FOR_WEIGHTS,
    FOR_WINDOWS = FOR_SCORES | FOR_WEIGHTS,
    FOR_CHOICES = FOR_CALIBRATE | FOR_WEIGHTS,
    FOR_LAYERS = FOR_CALIBRATE | FOR_EXTRACT,
    FOR_TEXT = FOR_RUNS | 1 << TOKENIZE,
    FOR_DEVICE = FOR_RUNS | 1 << SELFTEST,
    FOR_BUDGETS = FOR_CALIBRATE | 1 << ALLOCATE,
    FOR_ARMS = FOR_EVALUATE | FOR_SIZE,
    FOR_BATCHES = FOR_BUDGETS | FOR_SIZE,
    FOR_DRAWS = FOR_WINDOWS | FOR_SIZE,
    FOR_FORMATS = FOR_SCORES | FOR_SIZE | 1 << ALLOCATE,
    FOR_EXPORT = 1 << EXPORT,
    FOR_MODELS = FOR_TEXT | FOR_EXPORT | FOR_SIZE,
    FOR_ENGINES = FOR_BUDGETS | FOR_EXPORT,
    FOR_LENGTHS = FOR_BATCHES | FOR_EXTRACT,
    FOR_WRITERS = FOR_EXPORT | FOR_RUNS | FOR_SIZE | 1 << ALLOCATE,
    FOR_READERS = FOR_EXPORT | 1 << ALLOCATE | 1 << SHOW,
    FOR_KL_LIMITS = FOR_BUDGETS | FOR_WEIGHTS,
    FOR_GENERATE = 1 << GENERATE | 1 << FETCH,
    FOR_SAMPLING = FOR_WEIGHTS | FOR_GENERATE,
    FOR_ALL = (1 << COMMAND_COUNT) - 1,
};

#define OPTION(name_, kind_, field, commands_, placeholder_, fallback_)                                                \
    .name = (name_), .kind = OPTION_##kind_, .offset = offsetof(Options, field), .commands = FOR_##commands_,          \
    .placeholder = (placeholder_), .fallback = (fallback_)

enum { SOURCES = 1, WINDOWS, BUDGETS, SAMPLES };

#define PRICED .methods = "gradient|exact"

const Option option_table[] = {
    {OPTION("folder", PATH, folder, READERS, "DIR", NULL), .help = "the result folder that is read; the same as DIR"},
    {OPTION("model", MODEL, model, MODELS | FOR_GENERATE, "NAME", "HuggingFaceTB/SmolLM2-135M-Instruct"),
     .help = "a folder, LUNA's .pt file, or a hub name or short name with optional @revision; export looks where "
             "calibrate found it"},
    {OPTION("tokenizer", MODEL, tokenizer, TEXT | FOR_GENERATE, "NAME", NULL),
     .help = "a tokenizer file, folder or hub name to use instead of the model's"},
    {OPTION("weights", CHOICE, weights, OPERANDS | FOR_GENERATE, "native|nf4|nf4_double", "native"),
     .help = "the linear layers as stored, or rounded as bitsandbytes' 4-bit NF4, without or with double quantization"},
    {OPTION("rope-scaling", TEXT, rope_scaling, RUNS | FOR_GENERATE, "KIND:F", NULL),
     .help = "yarn:F, linear:F or none, instead of the model's own"},
    {OPTION("allow-long", SWITCH, allow_long, RUNS | FOR_GENERATE, NULL, NULL),
     .help = "go past the model's trained length"},
    {OPTION("text", CORPUS, text, TEXT, "TEXT", "builtin"), .rivalry = SOURCES, .is_list = true,
     .help = "the text that is scored: a file of plain text or JSON Lines, builtin, or wikitext-2:train|valid|test. "
             "Several are each reported by themselves too"},
    {OPTION("tokens", PATH, tokens, RUNS | FOR_GENERATE, "FILE", NULL), .rivalry = SOURCES,
     .help = "whitespace-separated token ids, instead of --text"},
    {OPTION("spans", COUNT, spans, WINDOWS, "N", "4"), .rivalry = WINDOWS,
     .help = "windows that are scored, from the start of each text"},
    {OPTION("span-ends", TEXT, span_ends, EVALUATE, "E,E", NULL), .is_list = true, .rivalry = WINDOWS,
     .help = "or: a window for each E, made of the last of the text's first E tokens; contexts may overlap"},
    {OPTION("context", COUNT, context, WINDOWS, "N", "1024"),
     .help = "tokens of a window before the scored ones; for weights, 256"},
    {OPTION("scored", COUNT, scored, WINDOWS, "N", NULL),
     .help = "tokens scored in a window (default: context - 1, at most 4096)"},
    {OPTION("smoke", SWITCH, smoke, EVALUATE, NULL, NULL),
     .help = "a quick trial: the first span, 4096 + 512 tokens, and a check of chunked against one-shot logits"},
    {OPTION("arms", ARMS, arms, ARMS, "A,B", "ref,q8_g32_rot,q4_g32_rot"), .is_list = true,
     .help = "FORMAT, KFORMAT/VFORMAT, ENGINE:TYPE[/TYPE] or plan:DIR, with optional +sinksN and +recentN; "
             "docs/formats.md has the formats"},
    {OPTION("plugin", PATH, plugin, FORMATS | FOR_GENERATE, "FILE.so", NULL), PRICED,
     .help = "a shared library with formats of your own, for a CPU. It is loaded only if this flag names it, never by "
             "a job file"},
    {OPTION("bits", NUMBER, bits, BUDGETS, "X", "4.5"), PRICED, .rivalry = BUDGETS,
     .help = "the budget: bits a value, with scales, sinks and the recent window counted"},
    {OPTION("max-kl", NUMBER, max_kl, KL_LIMITS, "X", NULL), PRICED, .rivalry = BUDGETS,
     .help = "or: the smallest plan whose mean KL stays under this. For weights, the limit of the format that is "
             "recommended (default: 0.05)"},
    {OPTION("memory", BYTES, memory, BUDGETS, "SIZE", NULL), PRICED, .rivalry = BUDGETS,
     .help = "or: the bytes, as in 10GiB, for --batch sequences of --length tokens and the fitted tables"},
    {OPTION("batch", COUNT, batch, BATCHES, "N", NULL), PRICED,
     .help = "sequences that share --memory (default: 1); for size, those projected (default: 8)"},
    {OPTION("length", COUNT, length, LENGTHS, "N", NULL),
     .help =
         "the length that you serve: bytes are counted at it, and calibrate also verifies there (default: a window's); "
         "for extract, the tokens that are read (default: 5000); for size, those projected (default: 32768)"},
    {OPTION("engine", TEXT, engine, ENGINES, "NAME", NULL), PRICED,
     .help = "llama.cpp, ik_llama.cpp, vllm, sglang, exllamav3 or heads: the plan is a setting that this loads; "
             "without a budget, the smallest safe one"},
    {OPTION("safe-kl", NUMBER, safe_kl, BUDGETS, "X", "0.01"), PRICED,
     .help = "an engine's setting is called safe if the upper bound of its KL is within this"},
    {OPTION("any-kernels", SWITCH, any_kernels, BUDGETS, NULL, NULL), PRICED,
     .help = "also pick settings for which the engine must be built with a flag"},
    {OPTION("head-scales", SWITCH, head_scales, EXPORT, NULL, NULL),
     .help = "give vllm an fp8 scale for each head instead of each layer; that needs FlashAttention 3 or later"},
    {OPTION("formats", TEXT, formats, CHOICES, "A,B", "fit"), .is_list = true, PRICED,
     .help = "what a plan may choose from: formats, or the families fit, fit_post and mm. For weights, the "
             "formats that are compared with F32 (default: F16,Q8_0,Q4_K_M,Q4_0,int4_g32)"},
    {OPTION("sinks", AMOUNT, sinks, CALIBRATE, "N", "4"), PRICED, .help = "first tokens that stay in 16 bits"},
    {OPTION("recent", AMOUNT, recent, CALIBRATE, "N", "32"), PRICED,
     .help = "last positions that each query reads in 16 bits"},
    {OPTION("sensitivity", CHOICE, sensitivity, CALIBRATE, "gradient|exact|mse", "gradient"),
     .help = "how cells are priced: by one backward pass, by a forward pass for each, or by squared error"},
    {OPTION("fit-text", CORPUS, fit_text, SCORES | FOR_GENERATE, "TEXT", NULL), .is_list = true,
     .help =
         "the texts of the sweep, or of dictionaries and fp8 scales (default: a part of --text that is not scored)"},
    {OPTION("fit-length", COUNT, fit_length, EVALUATE | FOR_GENERATE, "N", "8192"),
     .help = "tokens that those are fitted on, within the text's and the model's length"},
    {OPTION("fit-spans", COUNT, fit_spans, CALIBRATE, "N", "4"), .rivalry = SAMPLES, .help = "windows of the sweep"},
    {OPTION("recall", NUMBER, recall, CALIBRATE, "SHARE", "0.25"), PRICED,
     .help = "the share of them that is generated recall text; 0 also leaves it out of the verification"},
    {OPTION("save-samples", SWITCH, save_samples, CALIBRATE, NULL, NULL), PRICED,
     .help = "store each cell's sampled vectors and gradients in results.h5"},
    {OPTION("layers", TEXT, layers, LAYERS, "A,B-C", NULL), .is_list = true, .methods = "exact",
     .help = "the layers of an exact sweep; the others keep their prices by gradient. For extract, the layers "
             "that are stored (default: all)"},
    {OPTION("heads", TEXT, heads, EXTRACT, "A,B-C", NULL), .is_list = true,
     .help = "the query heads that are stored (default: all)"},
    {OPTION("npz", SWITCH, npz, EXTRACT, NULL, NULL),
     .help = "also write the matrices and tokens as numpy's npz files"},
    {OPTION("rows", COUNT, rows, CALIBRATE, "N", NULL), .methods = "mse", .rivalry = SAMPLES,
     .help = "for mse: sweep the first N lines longer than 200 characters, each cut to 512 tokens, instead of windows"},
    {OPTION("threshold", NUMBER, threshold, CALIBRATE, "X", "0.05"), .methods = "mse",
     .help = "for mse: a head whose 4-bit error is under this gets 4 bits; any other gets 8"},
    {OPTION("prompts", PATH, prompts, WEIGHTS, "FILE", NULL),
     .help = "one prompt a line, instead of the built-in ones"},
    {OPTION("arm", ARMS, arm, GENERATE, "ARM", "ref"), .help = "the cache's set-up, as one of evaluate's --arms"},
    {OPTION("prompt", TEXT, prompt, GENERATE, "TEXT", NULL), .rivalry = SOURCES,
     .help = "the text to continue; --tokens gives its ids instead"},
    {OPTION("max-tokens", COUNT, max_tokens, SAMPLING, "N", "80"), .help = "the most that follow a prompt"},
    {OPTION("temperature", NUMBER, temperature, SAMPLING, "X", "0.7"),
     .help = "of the draws; 0 takes the likeliest token"},
    {OPTION("top-k", AMOUNT, top_k, SAMPLING, "N", "40"),
     .help = "draw among so many of the likeliest tokens; 0 for all"},
    {OPTION("skip-gguf", SWITCH, skip_gguf, WEIGHTS, NULL, NULL), .help = "write no GGUF files"},
    {OPTION("device", CHOICE, device, DEVICE | FOR_GENERATE, "auto|cpu|cuda", "auto"),
     .help = "auto takes a visible GPU"},
    {OPTION("precision", CHOICE, precision, OPERANDS | FOR_GENERATE, "auto|bf16|f16|f32", "auto"),
     .help = "the operands of products; auto takes the fastest whose rounding adds little to each KL, and for "
             "extract f32"},
    {OPTION("seed", AMOUNT, seed, DRAWS | FOR_GENERATE, "N", "0"), .help = "of all random draws"},
    {OPTION("tokens-hash", TEXT, tokens_hash, RUNS, "HASH", NULL),
     .help = "refuse to run on other tokens; a result's job.yaml holds it"},
    {OPTION("threads", COUNT, threads, DEVICE | FOR_GENERATE, "N", NULL), .unsaved = true,
     .help = "CPU threads of each rank (default: its share of the cores)"},
    {OPTION("rank-memory", BYTES, rank_memory, RUNS | FOR_GENERATE, "SIZE", NULL), .unsaved = true,
     .help = "of the device, for each rank to keep weights and activations in (default: its share of what is free)"},
    {OPTION("scratch", PATH, scratch, CALIBRATE, "DIR", NULL), PRICED, .unsaved = true,
     .help = "where a backward pass keeps layer inputs if its activations do not fit (default: host memory)"},
    {OPTION("save-every", NUMBER, save_every, RUNS, "SECONDS", "120"), .unsaved = true,
     .help = "how often long tasks save themselves between layers, for a stopped job to resume from"},
    {OPTION("out", PATH, out, WRITERS, "DIR", NULL), .unsaved = true,
     .help = "the result folder (default: results/COMMAND-MODEL-HASH; for export, DIR/export-ENGINE)"},
    {OPTION("force", SWITCH, force, WRITERS, NULL, NULL), .unsaved = true, .help = "overwrite an earlier result"},
    {OPTION("quiet", SWITCH, quiet, ALL, NULL, NULL), .unsaved = true,
     .help = "show no progress; export prints only the flags"},
    {OPTION("help", SWITCH, help, ALL, NULL, NULL), .unsaved = true, .help = "show this help"},
    {OPTION("version", SWITCH, version, ALL, NULL, NULL), .unsaved = true, .help = "show the version"},
    {0},
};

static_assert(G_N_ELEMENTS(option_table) <= 64);

#define FIELD(type, options, option) G_STRUCT_MEMBER(type, options, (option)->offset)

const Option *option_find(const char *name, GError **error) {
    g_autofree char *dashed = g_strdelimit(g_strdup(name), "_", '-');
    for (const Option *option = option_table; option->name; option++)
        if (g_str_equal(dashed, option->name))
            return option;
    Guess guess = guess_new(dashed);
    guess_consider(&guess, "command");
    for (const Option *option = option_table; option->name; option++)
        guess_consider(&guess, option->name);
    g_autofree char *hint = guess_hint(&guess);
    error_set(error, EXIT_BAD_INPUT, "unknown option \"%s\"%s; `kvcal-mpi --help` lists them", name, hint);
    return NULL;
}

static bool refuse(const Option *option, const char *value, const char *wanted, GError **error) {
    return fail_input(error, "--%s is \"%s\", but must be %s", option->name, value, wanted);
}

static bool set_count(Options *options, const Option *option, const char *value, GError **error) {
    int lowest = option->kind == OPTION_COUNT;
    int highest = option->offset == offsetof(Options, threads) ? THREADS_MAX : COUNT_MAX;
    guint64 count;
    g_autofree char *wanted = g_strdup_printf("a whole number from %d to %d", lowest, highest);
    if (!g_ascii_string_to_unsigned(value, 10, lowest, highest, &count, NULL))
        return refuse(option, value, wanted, error);
    FIELD(int, options, option) = (int)count;
    return true;
}

// The bytes in a unit as GLib prints it; 0 for any other text.
static double unit_bytes(const char *unit) {
    static const char *const decimal[] = {"", "kB", "MB", "GB", "TB"}, *const binary[] = {"B", "KiB", "MiB", "GiB",
                                                                                          "TiB"};
    for (size_t power = 0; power < G_N_ELEMENTS(decimal); power++)
        if (g_ascii_strcasecmp(unit, decimal[power]) == 0 || g_ascii_strcasecmp(unit, binary[power]) == 0)
            return pow(strlen(unit) == 3 ? 1024 : 1000, (double)power);
    return 0;
}

static bool set_number(Options *options, const Option *option, const char *value, GError **error) {
    char *end;
    double number = g_ascii_strtod(value, &end);
    bool is_size = option->kind == OPTION_BYTES;
    FIELD(double, options, option) = number *= is_size ? unit_bytes(end + (*end == ' ')) : 1;
    return (isfinite(number) && (is_size ? number >= 1 : !*end && number >= 0)) ||
           refuse(option, value, is_size ? "a size such as 10GiB, 500MB or 4096" : "a number from 0 up", error);
}

static bool is_among(const char *value, const char *words) {
    g_auto(GStrv) choices = g_strsplit(words, "|", -1);
    return g_strv_contains((const char *const *)choices, value);
}

static bool refuse_choice(const Option *option, const char *value, GError **error) {
    g_auto(GStrv) choices = g_strsplit(option->placeholder, "|", -1);
    Guess guess = guess_new(value);
    for (char **choice = choices; *choice; choice++)
        guess_consider(&guess, *choice);
    g_autofree char *hint = guess_hint(&guess), *wanted = g_strconcat(option->placeholder, hint, NULL);
    return refuse(option, value, wanted, error);
}

// With the other words that YAML has for both.
static bool set_switch(Options *options, const Option *option, const char *value, GError **error) {
    g_autofree char *word = g_ascii_strdown(value, -1);
    FIELD(bool, options, option) = is_among(word, "true|yes|on");
    return FIELD(bool, options, option) || is_among(word, "false|no|off") ||
           refuse(option, value, "true or false", error);
}

bool option_suits_method(const Option *option, const Options *options) {
    return !option->methods || options->command != CALIBRATE || is_among(options->sensitivity, option->methods);
}

bool option_set(Options *options, const Option *option, const char *value, GError **error) {
    if (!*value || !g_utf8_validate(value, -1, NULL))
        return fail_input(error, "--%s needs a value%s", option->name, *value ? " in UTF-8" : "");
    options->numbers_set |= option_bit(option);
    switch (option->kind) {
    case OPTION_SWITCH:
        return set_switch(options, option, value, error);
    case OPTION_COUNT:
    case OPTION_AMOUNT:
        return set_count(options, option, value, error);
    case OPTION_NUMBER:
    case OPTION_BYTES:
        return set_number(options, option, value, error);
    default:
        if (option->kind == OPTION_CHOICE && !is_among(value, option->placeholder))
            return refuse_choice(option, value, error);
        g_free(FIELD(char *, options, option));
        FIELD(char *, options, option) = g_strdup(value);
        return true;
    }
}

static char *shortest_decimal(double number) {
    char *text = NULL;
    for (int digits = DBL_DIG; !text || g_ascii_strtod(text, NULL) != number; digits++) {
        g_free(text);
        text = g_strdup_printf("%.*g", digits, number);
    }
    return text;
}

char *option_get(const Options *options, const Option *option) {
    if (option->kind < OPTION_TEXT && !(options->numbers_set & option_bit(option)))
        return NULL;
    switch (option->kind) {
    case OPTION_SWITCH:
        return FIELD(bool, options, option) ? g_strdup("true") : NULL;
    case OPTION_COUNT:
    case OPTION_AMOUNT:
        return g_strdup_printf("%d", FIELD(int, options, option));
    case OPTION_NUMBER:
    case OPTION_BYTES:
        return shortest_decimal(FIELD(double, options, option));
    default:
        return g_strdup(FIELD(char *, options, option));
    }
}

void options_note_unused(const Options *options, const char *name, const char *reason) {
    const Option *option = option_find(name, NULL);
    g_autofree char *value = option_get(options, option);
    if (value && g_strcmp0(value, option->fallback) != 0)
        log_say("--%s has no effect, as %s.", name, reason);
}

void options_clear(Options *options) {
    for (const Option *option = option_table; option->name; option++)
        if (option->kind >= OPTION_TEXT)
            g_clear_pointer(&FIELD(char *, options, option), g_free);
}
