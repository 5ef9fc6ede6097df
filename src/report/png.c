#include "report/png.h"

#include <string.h>
#include <zlib.h>

static void append_number(GByteArray *file, uint32_t number) {
    g_byte_array_append(file, (const uint8_t *)&(uint32_t){GUINT32_TO_BE(number)}, sizeof number);
}

static void append_chunk(GByteArray *file, const char type[4], const void *content, size_t bytes) {
    append_number(file, bytes);
    guint start = file->len;
    g_byte_array_append(g_byte_array_append(file, (const uint8_t *)type, 4), content, bytes);
    append_number(file, crc32(0, file->data + start, file->len - start));
}

char *png_uri(const uint8_t *pixels, int width, int height) {
    enum { BITS = 4, WITH_PALETTE = 3, HEADER_BYTES = 13 };
    size_t line_bytes = 1 + (width + 1) / 2; // the first says that it has no filter
    g_autofree uint8_t *lines = g_malloc0(line_bytes * height);
    for (int y = 0; y < height; y++)
        for (int x = 0; x < width; x++)
            lines[y * line_bytes + 1 + x / 2] |= pixels[y * width + x] << (x % 2 ? 0 : BITS);
    uLongf packed_bytes = compressBound(line_bytes * height);
    g_autofree uint8_t *packed = g_malloc(packed_bytes);
    if (compress(packed, &packed_bytes, lines, line_bytes * height) != Z_OK)
        return g_strdup("data:,");

    struct {
        uint32_t width, height;
        uint8_t bits, colours, methods[3];
    } header = {GUINT32_TO_BE(width), GUINT32_TO_BE(height), BITS, WITH_PALETTE, {0}};
    uint8_t palette[SHADES + 1][3] = {0}, opacities[SHADES + 1] = {0};
    memcpy(palette, shade_colours, sizeof shade_colours);
    memset(opacities, UINT8_MAX, SHADES);
    g_autoptr(GByteArray) file = g_byte_array_append(g_byte_array_new(), (const uint8_t *)"\x89PNG\r\n\x1a\n", 8);
    append_chunk(file, "IHDR", &header, HEADER_BYTES);
    append_chunk(file, "PLTE", palette, sizeof palette);
    append_chunk(file, "tRNS", opacities, sizeof opacities);
    append_chunk(file, "IDAT", packed, packed_bytes);
    append_chunk(file, "IEND", "", 0);
    g_autofree char *text = g_base64_encode(file->data, file->len);
    return g_strconcat("data:image/png;base64,", text, NULL);
}
