#include "cache/format_name.h"

#include <stdlib.h>
#include <string.h>

#include "base/words.h"
#include "cache/plugin.h"

enum { GROUP_MAX = 9999, SMALLEST_ROTATION = 8 };

// In a spelling, B stands for the bits of a code, I for those of an index, and G for the group.
static const struct {
    const char *spelling;
    Format format;
    int fewest_bits, most_bits;
} spellings[] = {
    {"ref", {.kind = FORMAT_EXACT, .bits = 16}, 0, 0},
    {"f16", {.kind = FORMAT_F16, .bits = 16}, 0, 0},
    {"bf16", {.kind = FORMAT_BF16, .bits = 16}, 0, 0},
    {"f32", {.kind = FORMAT_EXACT, .bits = 32}, 0, 0},
    {"e4m3", {.kind = FORMAT_E4M3, .bits = 8}, 0, 0},
    {"e5m2", {.kind = FORMAT_E5M2, .bits = 8}, 0, 0},
    {"fp8", {.kind = FORMAT_SCALED_E4M3, .bits = 8}, 0, 0},
    {"mmB", {.kind = FORMAT_MINMAX}, 2, 8},
    {"qB_gG", {.kind = FORMAT_ABSMAX}, 2, 8},
    {"sB_gG", {.kind = FORMAT_SEARCHED}, 2, 8},
    {"dI", {.kind = FORMAT_DICTIONARY, .bits = 3, .group = 32}, 5, 6},
    {"intB_gG", {.kind = FORMAT_SYMMETRIC}, 2, 8},
    {"midB_gG", {.kind = FORMAT_MIDPOINT}, 2, 8},
    {"kiviB", {.kind = FORMAT_KIVI, .group = 32}, 2, 4},
    {"qB_0", {.kind = FORMAT_GGML_SIGNED, .group = 32}, 4, 6},
    {"q4_0_refit", {.kind = FORMAT_GGML_REFITTED, .bits = 4, .group = 32}, 0, 0},
    {"qB_1", {.kind = FORMAT_GGML_OFFSET, .group = 32}, 4, 5},
    {"q8_0", {.kind = FORMAT_GGML_Q8, .bits = 8, .group = 32}, 0, 0},
    {"iq4_nl", {.kind = FORMAT_GGML_IQ4, .bits = 4, .group = 32}, 0, 0},
    {"qB_1_head", {.kind = FORMAT_GGML_OFFSET}, 3, 4},
    {"int8_head", {.kind = FORMAT_VLLM_INT8, .bits = 8}, 0, 0},
    {"fp8_head", {.kind = FORMAT_VLLM_FP8, .bits = 8}, 0, 0},
    {"int4_head", {.kind = FORMAT_VLLM_INT4, .bits = 4}, 0, 0},
    {"lloydB", {.kind = FORMAT_LLOYD}, 3, 4},
    {"mxfp4_gG", {.kind = FORMAT_MXFP4, .bits = 4}, 0, 0},
    {"fitB", {.kind = FORMAT_FITTED}, 1, 8},
    {"fitB_post", {.kind = FORMAT_FITTED, .after_rope = true}, 1, 8},
};

static int *field_for(Format *format, char letter) {
    return letter == 'B' ? &format->bits : letter == 'I' ? &format->index_bits : letter == 'G' ? &format->group : NULL;
}

// Moves `*text` past the number.
static bool read_number(int *number, const char **text, int least, int most) {
    if (**text < '1' || **text > '9')
        return false;
    long value = strtol(*text, (char **)text, 10);
    *number = (int)value;
    return value >= least && value <= most;
}

static bool read_rotation(Format *format, const char *suffix) {
    if (!*suffix || format->bits >= 16 || format->kind == FORMAT_FITTED)
        return !*suffix;
    format->rotated = g_str_has_prefix(suffix, "_rot");
    if (!format->rotated)
        return g_str_equal(suffix, "_norot");
    suffix += strlen("_rot");
    int *limit = &format->rotation_limit;
    return !*suffix ||
           (read_number(limit, &suffix, SMALLEST_ROTATION, HEAD_SIZE_MAX) && !*suffix && !(*limit & (*limit - 1)));
}

static bool read_spelling(Format *format, const char *name, size_t row) {
    *format = spellings[row].format;
    for (const char *letter = spellings[row].spelling; *letter; letter++) {
        int *field = field_for(format, *letter);
        bool matches = !field ? *name++ == *letter
                       : *letter == 'G'
                           ? read_number(field, &name, 1, GROUP_MAX)
                           : read_number(field, &name, spellings[row].fewest_bits, spellings[row].most_bits);
        if (!matches)
            return false;
    }
    return read_rotation(format, name);
}

static bool read_name(Format *format, const char *name) {
    for (size_t row = 0; row < G_N_ELEMENTS(spellings); row++)
        if (read_spelling(format, name, row))
            return true;
    const KvcalPlugin *plugin = plugin_loaded();
    for (int i = 0; i < plugin->format_count; i++) {
        const KvcalFormat *own = &plugin->formats[i];
        *format = (Format){.kind = FORMAT_PLUGIN, .bits = own->code_bits, .group = own->group, .plugin = own};
        if (g_str_has_prefix(name, own->name) && read_rotation(format, name + strlen(own->name)))
            return true;
    }
    return false;
}

static GString *spell(Format format, size_t row) {
    GString *name = g_string_new(NULL);
    for (const char *letter = spellings[row].spelling; *letter; letter++)
        if (field_for(&format, *letter))
            g_string_append_printf(name, "%d", *field_for(&format, *letter));
        else
            g_string_append_c(name, *letter);
    return name;
}

static void consider_rotations(Guess *guess, const char *stem) {
    static const char *const suffixes[] = {"", "_rot", "_norot"};
    for (size_t i = 0; i < G_N_ELEMENTS(suffixes); i++) {
        g_autofree char *name = g_strconcat(stem, suffixes[i], NULL);
        if (read_name(&(Format){0}, name))
            guess_consider(guess, name);
    }
}

// Among the usual groups.
static char *format_hint(const char *name) {
    Guess guess = guess_new(name);
    for (size_t row = 0; row < G_N_ELEMENTS(spellings); row++)
        for (int bits = spellings[row].fewest_bits; bits <= spellings[row].most_bits; bits++)
            for (int group = 16; group <= 128; group *= 2) {
                g_autoptr(GString) stem = spell((Format){.bits = bits, .index_bits = bits, .group = group}, row);
                consider_rotations(&guess, stem->str);
            }
    for (int i = 0; i < plugin_loaded()->format_count; i++)
        consider_rotations(&guess, plugin_loaded()->formats[i].name);
    return strchr(name, '+') ? g_strdup(" (an arm may end in one +sinksN and one +recentN)") : guess_hint(&guess);
}

bool format_parse(Format *format, const char *name, GError **error) {
    if (read_name(format, name))
        return true;
    g_autoptr(GString) known = g_string_new(NULL);
    for (size_t row = 0; row < G_N_ELEMENTS(spellings); row++) {
        const char *spelling = spellings[row].spelling, *mark = strpbrk(spelling, "BI");
        g_string_append_printf(known, "%s%.*s", row ? ", " : "", (int)strcspn(spelling, "BI"), spelling);
        if (mark)
            g_string_append_printf(known, "[%d-%d]%s", spellings[row].fewest_bits, spellings[row].most_bits, mark + 1);
    }
    for (int i = 0; i < plugin_loaded()->format_count; i++)
        g_string_append_printf(known, ", %s", plugin_loaded()->formats[i].name);
    g_autofree char *hint = format_hint(name);
    return fail_input(error, "unknown format \"%s\"%s; there are %s; G values share a scale, and _rot adds a rotation",
                      name, hint, known->str);
}

static GString *append_rotation(GString *name, Format format) {
    g_string_append(name, format.rotated ? "_rot" : "");
    if (format.rotation_limit)
        g_string_append_printf(name, "%d", format.rotation_limit);
    return name;
}

char *format_name(Format format) {
    if (format.plugin)
        return g_string_free(append_rotation(g_string_new(format.plugin->name), format), FALSE);
    for (size_t row = 0; row < G_N_ELEMENTS(spellings); row++) {
        g_autoptr(GString) name = spell(format, row);
        Format named;
        if (read_spelling(&named, append_rotation(name, format)->str, row) && format_equal(named, format))
            return g_string_free(g_steal_pointer(&name), FALSE);
    }
    g_error("a format of kind %d has no name", format.kind);
}

bool format_equal(Format a, Format b) {
    return a.kind == b.kind && a.bits == b.bits && a.group == b.group && a.index_bits == b.index_bits &&
           a.rotated == b.rotated && a.rotation_limit == b.rotation_limit && a.after_rope == b.after_rope &&
           a.plugin == b.plugin;
}

bool format_parse_for_plan(Format *format, const char *name, GError **error) {
    return format_parse(format, name, error) &&
           (!format_scale_count(*format) ||
            fail_input(error,
                       "a plan cannot have %s, whose scales are fitted for a whole layer; evaluate takes it as an arm",
                       name));
}

int format_list_add(GArray *formats, Format format) {
    for (guint i = 0; i < formats->len; i++)
        if (format_equal(g_array_index(formats, Format, i), format))
            return (int)i;
    g_array_append_val(formats, format);
    return (int)formats->len - 1;
}

static bool add_family(GArray *formats, const char *name) {
    static const struct {
        const char *name;
        Format narrowest;
    } families[] = {{"fit", {.kind = FORMAT_FITTED, .bits = 1}},
                    {"fit_post", {.kind = FORMAT_FITTED, .bits = 1, .after_rope = true}},
                    {"mm", {.kind = FORMAT_MINMAX, .bits = 2}}};
    for (size_t i = 0; i < G_N_ELEMENTS(families); i++)
        if (g_str_equal(name, families[i].name)) {
            for (Format format = families[i].narrowest; format.bits <= 8; format.bits++)
                format_list_add(formats, format);
            return true;
        }
    return false;
}

GArray *format_list_parse(const char *text, GError **error) {
    g_autoptr(GArray) formats = g_array_new(FALSE, FALSE, sizeof(Format));
    g_auto(GStrv) names = g_strsplit(text, ",", -1);
    for (char **name = names; *name; name++) {
        Format format;
        if (add_family(formats, g_strstrip(*name)))
            continue;
        if (!format_parse_for_plan(&format, *name, error))
            return NULL;
        format_list_add(formats, format);
    }
    return g_steal_pointer(&formats);
}

char *format_obstacle(Format format, int head_size, bool keys) {
    if (format.group && head_size % format.group && !format_spans_tokens(format, keys))
        return g_strdup_printf("groups of %d do not divide the head size, %d", format.group, head_size);
    return NULL;
}

bool format_check_recent(Format format, int recent, GError **error) {
    if (!format_spans_tokens(format, true) || recent >= TOKEN_GROUP)
        return true;
    g_autofree char *name = format_name(format);
    return fail_input(
        error, "%s needs a recent window of at least %d, not %d: its keys wait for their group of tokens to fill", name,
        TOKEN_GROUP, recent);
}
