#include "output/stack_table.h"

#include <math.h>
#include <stdio.h>

typedef struct {
    double mean, lowest, highest;
    size_t place_of_highest, zeros;
} Spread;

static Spread spread_of(const json_t *layer, const char *key) {
    const json_t *numbers = json_object_get(layer, key);
    Spread spread = {.lowest = INFINITY, .highest = -INFINITY};
    for (size_t i = 0; i < json_array_size(numbers); i++) {
        double number = json_number_value(json_array_get(numbers, i));
        spread.mean += number / (double)json_array_size(numbers);
        spread.lowest = fmin(spread.lowest, number);
        spread.place_of_highest = number > spread.highest ? i : spread.place_of_highest;
        spread.highest = fmax(spread.highest, number);
        spread.zeros += number == 0;
    }
    return spread;
}

static void print_spread(const json_t *layer, const char *key, int decimals) {
    Spread spread = spread_of(layer, key);
    printf("  %8.*f %7.*f %7.*f", decimals, spread.mean, decimals, spread.lowest, decimals, spread.highest);
}

static void print_attention(const json_t *stack, const char *label) {
    const json_t *layers = json_object_get(stack, "attention");
    if (!layers)
        return;
    printf("\nAttention%s, %zu heads of %d x %d: the mean, lowest and highest head.\n\n", label,
           json_array_size(json_object_get(stack, "heads")), json_member_count(stack, "queries"),
           json_member_count(stack, "keys"));
    printf("layer  %24s  %24s  %24s\n", "entropy, nats", "distance, tokens", "mass on the first token");
    for (size_t i = 0; i < json_array_size(layers); i++) {
        const json_t *layer = json_array_get(layers, i);
        printf("%5d", json_member_count(layer, "layer"));
        print_spread(layer, "entropy", 2);
        print_spread(layer, "mean_distance", 1);
        print_spread(layer, "first_token_mass", 3);
        printf("\n");
    }
}

static void print_routers(const json_t *stack, const char *label) {
    const json_t *layers = json_object_get(stack, "routers");
    if (!layers)
        return;
    printf("\nExpert load%s: the share of tokens that each of %zu experts gets.\n\n", label,
           json_array_size(json_object_get(json_array_get(layers, 0), "load")));
    printf("layer  %8s %7s %7s  busiest  unused\n", "mean", "lowest", "highest");
    for (size_t i = 0; i < json_array_size(layers); i++) {
        const json_t *layer = json_array_get(layers, i);
        Spread load = spread_of(layer, "load");
        printf("%5d", json_member_count(layer, "layer"));
        print_spread(layer, "load", 3);
        printf("  %7zu  %6zu\n", load.place_of_highest, load.zeros);
    }
}

void stack_table_print(const json_t *summary) {
    const json_t *stacks = json_object_get(summary, "stacks");
    for (size_t i = 0; i < json_array_size(stacks); i++) {
        const json_t *stack = json_array_get(stacks, i);
        const char *name = json_member_text(stack, "name", NULL);
        g_autofree char *label = name ? g_strdup_printf(" (%s)", name) : g_strdup("");
        print_attention(stack, label);
        print_routers(stack, label);
    }
    printf("\n");
    const char *file;
    json_t *bytes;
    json_object_foreach(json_object_get(summary, "matrix_bytes"), file, bytes) {
        g_autofree char *size = g_format_size_full(json_integer_value(bytes), G_FORMAT_SIZE_IEC_UNITS);
        printf("%s: %s of matrices\n", file, size);
    }
}
