#include "report/thumbnails.h"

#include <string.h>

#include "report/png.h"
#include "report/stack_table.h"

enum { STRIP_HEADS = 16, GAP = 2, SHOWN_SIDE = 52, SHOWN_SIDE_OF_FEW = 96, FEW_THUMBNAILS = 100 };

static const Scale SCALE = {.low = 0.01, .high = 1, .is_log = true, .unit = "highest probability in the pixel"};

// Some heads of a layer, side by side.
typedef struct {
    const float *values; // [head][side][side]
    int layer, first, count, side, shown_side;
} Strip;

static char *strip_uri(Strip strip) {
    int side = strip.side, width = strip.count * (side + GAP);
    g_autofree uint8_t *pixels = memset(g_malloc(width * side), PIXEL_CLEAR, width * side);
    for (int head = 0; head < strip.count; head++)
        for (int y = 0; y < side; y++)
            for (int x = 0; x < side; x++, strip.values++)
                if (*strip.values > 0)
                    pixels[y * width + head * (side + GAP) + x] = scale_shade(SCALE, *strip.values);
    return png_uri(pixels, width, side);
}

static void add_strip(Page *page, Strip strip, const json_t *heads) {
    g_autofree char *uri = strip_uri(strip);
    page_markup(page, "<figure style=\"width:%dpx\"><figcaption>layer %d</figcaption><div>",
                strip.count * strip.shown_side, strip.layer);
    for (int head = 0; head < strip.count; head++)
        page_markup(page, "<span>%lld</span>", json_integer_value(json_array_get(heads, strip.first + head)));
    page_markup(page, "</div><img alt=\"layer %d\" src=\"%s\"></figure>\n", strip.layer, uri);
}

static void add_stack(Page *page, const json_t *stack, const Dataset *thumbnails) {
    int layers = (int)thumbnails->dimensions[0].size, heads = (int)thumbnails->dimensions[1].size,
        side = (int)thumbnails->dimensions[2].size;
    g_autofree char *label = stack_label(stack), *heading = g_strconcat("Thumbnails", label, NULL);
    page_heading(page, heading);
    page_introduce(page,
                   "A square for each head, under its number: %d queries from top to bottom, and %d keys from left to "
                   "right. It is blank where nothing is read.",
                   json_member_count(stack, "queries"), json_member_count(stack, "keys"));
    page_legend(page, SCALE);
    page_markup(page, "<div class=strips>");
    for (int layer = 0; layer < layers; layer++)
        for (int first = 0; first < heads; first += STRIP_HEADS)
            add_strip(page,
                      (Strip){(const float *)thumbnails->data + ((size_t)layer * heads + first) * side * side,
                              json_member_count(json_array_get(json_object_get(stack, "attention"), layer), "layer"),
                              first, MIN(STRIP_HEADS, heads - first), side,
                              layers * heads > FEW_THUMBNAILS ? SHOWN_SIDE : SHOWN_SIDE_OF_FEW},
                      json_object_get(stack, "heads"));
    page_markup(page, "</div>\n");
}

void page_thumbnails(Page *page, const Results *results) {
    size_t i;
    json_t *stack;
    json_array_foreach(json_object_get(results->summary, "stacks"), i, stack) {
        const char *name = json_member_text(stack, "name", "");
        const Dataset *thumbnails =
            results_find(results, name, *name ? "/attention/thumbnails" : "attention/thumbnails");
        if (thumbnails)
            add_stack(page, stack, thumbnails);
    }
}
