// Arms and what they measured, one table for each length.
#include "output/arm_table.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

typedef struct {
    const char *key, *title;
    int width, decimals; // three significant digits if `decimals` is 0
    double factor;
} Column;

static const Column columns[] = {
    {"bits", "bits", 6, 2, 1},
    {"mean_kl", "mean KL", 9, 0, 1},
    {"kl_low", "95% from", 9, 0, 1},
    {"kl_high", "to", 9, 0, 1},
    {"predicted_kl", "predicted", 10, 0, 1},
    {"recall_kl", "recall KL", 10, 0, 1},
    {"median_kl", "median", 9, 0, 1},
    {"p99_kl", "p99", 9, 0, 1},
    {"top1", "top-1 %", 8, 1, 100},
    {"ppl", "perplexity", 11, 3, 1},
};

// A trained model stays far below this, even a small one on hard text.
static const double ODD_PERPLEXITY = 200;

// Consecutive arms of one length.
typedef struct {
    json_t *arms;
    size_t first, end;
    int name_width;
} Group;

static const char *name_of(Group group, size_t i) {
    return json_member_text(json_array_get(group.arms, i), "arm", "");
}

static bool group_has(Group group, const char *key) {
    for (size_t i = group.first; i < group.end; i++)
        if (json_object_get(json_array_get(group.arms, i), key))
            return true;
    return false;
}

static void print_figures(Group group) {
    const Column *end = columns + G_N_ELEMENTS(columns);
    printf("%-*s", group.name_width, "arm");
    for (const Column *column = columns; column < end; column++)
        if (group_has(group, column->key))
            printf(" %*s", column->width, column->title);
    for (size_t i = group.first; i < group.end; i++) {
        printf("\n%-*s", group.name_width, name_of(group, i));
        for (const Column *column = columns; column < end; column++) {
            double value = column->factor * json_member_number(json_array_get(group.arms, i), column->key);
            if (!group_has(group, column->key))
                continue;
            if (isnan(value))
                printf(" %*s", column->width, "-");
            else
                printf(column->decimals ? " %*.*f" : " %*.*g", column->width, column->decimals ? column->decimals : 3,
                       value);
        }
    }
    printf("\n");
}

// The first arm is `ref`.
static void print_positions(Group group) {
    for (size_t row = group.first; row < group.end && group.end - group.first > 1; row++) {
        printf(row == group.first ? "\n%-*s" : "%-*s", group.name_width,
               row == group.first ? "KL at positions" : name_of(group, row));
        size_t i;
        json_t *bin;
        json_array_foreach(json_object_get(json_array_get(group.arms, row), "kl_by_position"), i, bin) {
            g_autofree char *text = row == group.first ? g_strdup_printf("%d-%d", json_member_count(bin, "first"),
                                                                         json_member_count(bin, "last"))
                                                       : g_strdup_printf("%.3g", json_member_number(bin, "mean_kl"));
            printf(" %13s", text);
        }
        printf("\n");
    }
}

static void print_group(Group group, bool held_out) {
    json_t *first = json_array_get(group.arms, group.first);
    int spans = json_member_count(first, "spans"), length = json_member_count(first, "length");
    if (spans)
        printf("\nKL from ref in nats, on %d %sspan%s of %d tokens, %d scored in each.\n\n", spans,
               held_out ? "held-out " : "", spans == 1 ? "" : "s", length, json_member_count(first, "scored"));
    else
        printf("\nKL in nats at %d tokens, predicted and not measured; `evaluate --arms plan:DIR` measures it.\n\n",
               length);
    print_figures(group);
    if (spans)
        print_positions(group);
}

// Each arm against the one with the next lower KL.
static void print_differences(const json_t *summary, Group group) {
    const json_t *pairs = json_object_get(summary, "kl_differences");
    if (json_array_size(pairs))
        printf("\n%-*s %9s %9s %9s  %s\n", group.name_width, "KL, paired", "more by", "95% from", "to",
               "than the next better arm");
    for (size_t row = group.first; row < group.end; row++) {
        json_t *nearest = NULL, *pair;
        size_t i;
        json_array_foreach(pairs, i, pair) {
            if (g_str_equal(json_member_text(pair, "arm", ""), name_of(group, row)) &&
                (!nearest || json_member_number(pair, "kl") < json_member_number(nearest, "kl")))
                nearest = pair;
        }
        if (nearest)
            printf("%-*s %9.3g %9.3g %9.3g  %s%s\n", group.name_width, name_of(group, row),
                   json_member_number(nearest, "kl"), json_member_number(nearest, "low"),
                   json_member_number(nearest, "high"), json_member_text(nearest, "less", ""),
                   json_member_number(nearest, "low") > 0 ? "" : ", within the noise");
    }
}

static void print_sizes(const json_t *summary, Group group) {
    printf("\nBits and bytes are those of one sequence of %d tokens.\n", json_member_count(summary, "served_length"));
    for (size_t i = group.first; i < group.end; i++) {
        json_t *arm = json_array_get(group.arms, i);
        json_int_t fixed = json_integer_value(json_object_get(arm, "fixed_bytes"));
        g_autofree char *bytes =
            g_format_size_full(json_integer_value(json_object_get(arm, "bytes")), G_FORMAT_SIZE_IEC_UNITS);
        g_autofree char *tables = g_format_size_full(fixed, G_FORMAT_SIZE_IEC_UNITS);
        printf("%-*s %s", group.name_width, name_of(group, i), bytes);
        if (fixed)
            printf(", and %s of tables for all sequences", tables);
        printf("; engines: %s\n", json_member_text(arm, "engines", "none"));
    }
}

void arm_table_print_unavailable(const json_t *summary) {
    size_t i;
    json_t *arm;
    json_array_foreach(json_object_get(summary, "unavailable"), i, arm)
        printf("%s is not available: %s\n", json_member_text(arm, "arm", ""), json_member_text(arm, "reason", ""));
}

static void print_notes(const json_t *summary, Group all) {
    size_t i;
    json_t *arm;
    arm_table_print_unavailable(summary);
    const char *precision = json_member_text(summary, "precision", "");
    double floor = json_member_number(summary, "floor_kl"),
           limit = json_member_number(json_object_get(summary, "budget"), "max_kl");
    if (floor > 0)
        printf("Rounding floor: %s arithmetic alone has a KL of %.2g from f32.\n", precision, floor);
    else if (*precision)
        printf("Rounding floor: none, as the arithmetic is f32.\n");
    double perplexity = json_member_number(json_array_get(all.arms, 0), "ppl");
    if (perplexity > ODD_PERPLEXITY)
        printf("A perplexity of %.0f with an exact cache is odd: check the tokenizer, its BOS and the text.\n",
               perplexity);
    const json_t *chunking = json_object_get(summary, "chunking");
    if (chunking)
        printf("Chunks of %d rows against one shot: mean KL %.2g, and log-probabilities at most %.2g apart.\n",
               json_member_count(chunking, "chunk_rows"), json_member_number(chunking, "mean_kl"),
               json_member_number(chunking, "max_logp_gap"));
    json_array_foreach(all.arms, i, arm) {
        int length = json_member_count(arm, "length");
        if (floor > 0 && json_member_number(arm, "mean_kl") > 0 &&
            !g_str_equal(json_member_text(arm, "precision", ""), precision))
            printf("%s at %d tokens is too near that floor, and was measured in f32.\n", name_of(all, i), length);
        if (g_str_equal(name_of(all, i), "plan") &&
            fmax(json_member_number(arm, "mean_kl"), json_member_number(arm, "recall_kl")) > limit)
            printf("The plan misses --max-kl %g on the held-out spans of %d tokens; fit it on text that is more like "
                   "them.\n",
                   limit, length);
    }
}

void arm_table_print(const json_t *summary) {
    Group all = {.arms = json_object_get(summary, "arms"), .name_width = (int)strlen("KL at positions")}, first = {0};
    all.end = json_array_size(all.arms);
    for (size_t i = 0; i < all.end; i++)
        all.name_width = MAX(all.name_width, (int)strlen(name_of(all, i)));
    for (Group group = all; group.first < all.end; group.first = group.end) {
        int length = json_member_count(json_array_get(all.arms, group.first), "length");
        for (group.end = group.first;
             group.end < all.end && json_member_count(json_array_get(all.arms, group.end), "length") == length;)
            group.end++;
        print_group(group, json_object_get(summary, "heads"));
        first = group.first ? first : group;
    }
    print_differences(summary, first);
    print_sizes(summary, first);
    print_notes(summary, all);
}
