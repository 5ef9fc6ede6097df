// A plan, layer by head; or by cell, for latent attention.
#include "output/head_table.h"

#include <math.h>
#include <stdio.h>

enum { HEADS_A_LINE = 8, BITS_MAX = 16, DEAREST_CELLS = 5 };

static const char *const side_keys[] = {"k", "v"}, *const side_names[] = {"keys", "values"};

// Cells are numbered [entry][side]. An entry of latent attention has one side, and NULL for the other.
static json_t *cell_of(const json_t *heads, size_t cell) {
    return json_object_get(json_array_get(heads, cell / 2), side_keys[cell % 2]);
}

static int bits_of(const json_t *heads, size_t cell) {
    return CLAMP(json_member_count(cell_of(heads, cell), "bits"), 0, BITS_MAX);
}

static void print_grid(const json_t *heads, bool priced) {
    int count = json_member_count(json_array_get(heads, json_array_size(heads) - 1), "head") + 1;
    printf("\nlayer");
    for (int column = 0; column < MIN(count, HEADS_A_LINE); column++)
        printf("  %*s%d", priced ? 7 : 10, count > HEADS_A_LINE ? "head +" : "head ", column);
    size_t i;
    json_t *head;
    json_array_foreach(heads, i, head) {
        int index = json_member_count(head, "head");
        if (index % HEADS_A_LINE == 0)
            printf(index ? "\n%+5d" : "\n%5d", index ? index : json_member_count(head, "layer"));
        if (priced)
            printf("  %5d/%-2d", bits_of(heads, 2 * i), bits_of(heads, 2 * i + 1));
        else
            printf("  %#9.3g %d", json_member_number(head, "mse_4bit"), bits_of(heads, 2 * i));
    }
    printf("\n");
}

static void print_latent_grid(const json_t *heads, bool priced) {
    int parts = json_member_count(json_array_get(heads, json_array_size(heads) - 1), "head") + 1;
    int width = priced ? 7 : 11;
    printf("\nlayer  %*s", width, "rotary");
    for (int part = 0; part < parts; part++)
        printf("  %*s%d", width - (part < 10 ? 1 : 2), "part ", part);
    for (size_t cell = 0; cell < 2 * json_array_size(heads); cell++) {
        json_t *entry = json_array_get(heads, cell / 2);
        if (!cell_of(heads, cell))
            continue;
        if (cell % 2 == 0)
            printf("\n%5d", json_member_count(entry, "layer"));
        if (priced)
            printf("  %*d", width, bits_of(heads, cell));
        else
            printf("  %#9.3g %d", json_member_number(entry, "mse_4bit"), bits_of(heads, cell));
    }
    printf("\n");
}

static void print_widths(const json_t *heads, bool by_cell) {
    int counts[BITS_MAX + 1] = {0}, total = 0;
    double sum = 0;
    for (size_t cell = 0; cell < 2 * json_array_size(heads); cell += by_cell ? 1 : 2) {
        if (!cell_of(heads, cell))
            continue;
        total++;
        counts[bits_of(heads, cell)]++;
        sum += bits_of(heads, cell);
    }
    printf("\n%s by width:", by_cell ? "Cells" : "Heads");
    for (int bits = 0; bits <= BITS_MAX; bits++)
        if (counts[bits])
            printf(" %d at %d bit%s,", counts[bits], bits, bits == 1 ? "" : "s");
    printf(" %.2f on average before scales.\n", sum / total);
}

static char *cell_name(const json_t *heads, size_t cell) {
    int head = json_member_count(json_array_get(heads, cell / 2), "head");
    if (cell_of(heads, cell ^ 1))
        return g_strdup_printf("head %d %s", head, side_names[cell % 2]);
    return cell % 2 ? g_strdup_printf("latent part %d", head) : g_strdup("rotary key");
}

static void print_dearest(const json_t *heads, const char *rival) {
    size_t cells = 2 * json_array_size(heads);
    g_autofree double *kl = g_new0(double, cells);
    double total = 0;
    for (size_t cell = 0; cell < cells; cell++)
        total += kl[cell] = cell_of(heads, cell) ? json_member_number(cell_of(heads, cell), "rival_kl") : 0;
    printf("The cells that %s hurts most, by their share of its predicted KL:\n", rival);
    for (size_t place = 0; place < MIN(DEAREST_CELLS, cells) && total > 0; place++) {
        size_t worst = 0;
        for (size_t cell = 1; cell < cells; cell++)
            worst = kl[cell] > kl[worst] ? cell : worst;
        g_autofree char *name = cell_name(heads, worst);
        if (cell_of(heads, worst))
            printf("  %5.1f%%  layer %d %s\n", 100 * kl[worst] / total,
                   json_member_count(json_array_get(heads, worst / 2), "layer"), name);
        kl[worst] = -1;
    }
}

void head_table_print(const json_t *summary) {
    json_t *heads = json_object_get(summary, "heads");
    const char *rival = json_member_text(summary, "rival", NULL);
    bool latent = json_object_get(summary, "latent_parts");
    if (rival)
        printf("\nThe plan: bits of %s.\n",
               latent ? "the rotary key and of each part of the latent" : "each KV head's keys/values");
    else
        printf("\n%s, and its width: 4 bits under %g, else 8.\n",
               latent ? "The squared error at 4 bits of the rotary key and of each part of the latent"
                      : "Each KV head's squared error at 4 bits (keys + values)",
               json_member_number(summary, "threshold"));
    (latent ? print_latent_grid : print_grid)(heads, rival);
    print_widths(heads, rival || latent);
    if (rival)
        print_dearest(heads, rival);
}
