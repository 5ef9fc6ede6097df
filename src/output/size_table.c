#include "output/size_table.h"

#include <stdio.h>
#include <string.h>

#include "output/arm_table.h"

static long long bytes_of(const json_t *object, const char *key) {
    return json_integer_value(json_object_get(object, key));
}

static void print_size(int width, long long bytes) {
    g_autofree char *text = g_format_size_full(MAX(bytes, 0), G_FORMAT_SIZE_IEC_UNITS);
    // GLib's space before the unit can take several bytes.
    printf("%*s%s", MAX(width - (int)g_utf8_strlen(text, -1), 0), "", text);
}

static void print_packing(const json_t *packing) {
    printf("\n%s packs %lld bytes of normal f32 values into %lld of codes and %lld of scales, %g bits a value.\n"
           "The largest error is %.5f of a scale, against a bound of 0.5; the mean squared error is %.3g.\n",
           json_member_text(packing, "format", ""), bytes_of(packing, "original_bytes"),
           bytes_of(packing, "packed_bytes"), bytes_of(packing, "scale_bytes"), json_member_number(packing, "bits"),
           json_member_number(packing, "max_error_in_scales"), json_member_number(packing, "mse"));
}

static void print_model(const json_t *config) {
    int cached = json_member_count(config, "cached_layers"), sliding = json_member_count(config, "sliding_layers");
    if (json_object_get(config, "latent_size"))
        printf("\n%d layers cache a rotary key of %d and a latent of %d", cached, json_member_count(config, "head_dim"),
               json_member_count(config, "latent_size"));
    else
        printf("\n%d layers cache %d KV heads of size %d", cached, json_member_count(config, "kv_heads"),
               json_member_count(config, "head_dim"));
    printf(": %lld bytes a token in 16 bits.\n", bytes_of(config, "fp16_bytes_per_token"));
    if (sliding)
        printf("%d of them hold only the last %d tokens.\n", sliding, json_member_count(config, "sliding_window"));
    if (bytes_of(config, "state_bytes"))
        printf("%d linear-attention layers hold %lld bytes of state for a sequence of any length.\n",
               json_member_count(config, "layers") - cached, bytes_of(config, "state_bytes"));
}

static void print_measured(const json_t *summary, int name_width) {
    const json_t *shapes = json_object_get(summary, "cache");
    json_t *shape, *arm;
    size_t row, column;
    printf("\nBytes of keys and values, measured from buffers for batch x tokens.\n\n%-*s", name_width, "arm");
    json_array_foreach(shapes, column, shape) {
        g_autofree char *title =
            g_strdup_printf("%d x %d", json_member_count(shape, "batch"), json_member_count(shape, "tokens"));
        printf(" %12s", title);
    }
    json_array_foreach(json_object_get(summary, "arms"), row, arm) {
        const char *name = json_member_text(arm, "arm", "");
        printf("\n%-*s", name_width, name);
        json_array_foreach(shapes, column, shape)
            printf(" %12lld", bytes_of(json_object_get(shape, "arm_bytes"), name));
    }
    printf("\n");
}

static void print_projected(const json_t *summary, int name_width) {
    const json_t *projection = json_object_get(summary, "projection_only");
    int tokens = json_member_count(projection, "tokens");
    printf("\nProjected for %d x %d tokens. The total has all sequences and the tables%s.\n\n",
           json_member_count(projection, "batch"), tokens,
           bytes_of(projection, "state_bytes") ? ", and the states" : "");
    printf("%-*s %6s %12s %12s %12s %16s\n", name_width, "arm", "bits", "a sequence", "tables", "total", "in bytes");
    json_t *arm;
    size_t row;
    json_array_foreach(json_object_get(summary, "arms"), row, arm) {
        printf("%-*s %6.2f", name_width, json_member_text(arm, "arm", ""), json_member_number(arm, "bits"));
        print_size(13, bytes_of(arm, "bytes"));
        print_size(13, bytes_of(arm, "fixed_bytes"));
        print_size(13, bytes_of(arm, "total_bytes"));
        printf(" %16lld\n", bytes_of(arm, "total_bytes"));
    }
    int longest = json_member_count(json_object_get(summary, "config"), "max_positions");
    if (tokens > longest)
        printf("The model was trained for only %d positions.\n", longest);
}

void size_table_print(const json_t *summary) {
    int name_width = 0;
    json_t *arm;
    size_t row;
    json_array_foreach(json_object_get(summary, "arms"), row, arm)
        name_width = MAX(name_width, (int)strlen(json_member_text(arm, "arm", "")));
    print_packing(json_object_get(summary, "packing"));
    print_model(json_object_get(summary, "config"));
    print_measured(summary, name_width);
    print_projected(summary, name_width);
    arm_table_print_unavailable(summary);
}
