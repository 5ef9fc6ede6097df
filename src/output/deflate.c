#include "output/deflate.h"

#include <isa-l.h>
#include <string.h>

const uint8_t DEFLATE_END[2] = {0x03, 0x00}; // an empty final block

// The lowest level that fits its codes to the data. A history of two bytes finds runs alone: other repeats in attention
// are chance, and cost more time and bytes than they save.
enum { LEVEL = 1, LEVEL_BYTES = ISAL_DEF_LVL1_DEFAULT, HISTORY_BITS = 1 };

static uint32_t append_blocks(GByteArray *to, const void *plain, size_t bytes) {
    enum { STORED_BLOCK_HEADER = 5, STORED_BLOCK_BYTES = 65535, SLACK = 512 };
    guint start = to->len, room = bytes + STORED_BLOCK_HEADER * (bytes / STORED_BLOCK_BYTES) + SLACK;
    g_byte_array_set_size(to, start + room);
    g_autofree struct isal_zstream *stream = g_new(struct isal_zstream, 1);
    g_autofree uint8_t *work = g_malloc(LEVEL_BYTES);
    isal_deflate_stateless_init(stream);
    stream->level = LEVEL;
    stream->level_buf = work;
    stream->level_buf_size = LEVEL_BYTES;
    stream->hist_bits = HISTORY_BITS;
    stream->flush = FULL_FLUSH;
    stream->next_in = (uint8_t *)plain;
    stream->avail_in = bytes;
    stream->next_out = to->data + start;
    stream->avail_out = room;
    if (isal_deflate_stateless(stream) != COMP_OK)
        g_error("ISA-L refused room for stored blocks");
    g_byte_array_set_size(to, start + stream->total_out);
    return stream->total_out;
}

void deflate_strip(GByteArray *to, const void *plain, size_t bytes) {
    guint start = to->len;
    g_byte_array_set_size(to, start + sizeof(Strip));
    Strip strip = {bytes, crc32_gzip_refl(0, plain, bytes), append_blocks(to, plain, bytes)};
    memcpy(to->data + start, &strip, sizeof strip);
}

// `size` is a constant where this is inlined, so that the loop vectorizes.
static inline void shuffle_row(uint8_t *restrict planes, size_t plane_bytes, const uint8_t *restrict row, int64_t count,
                               int size) {
    for (int64_t i = 0; i < count; i++)
        for (int byte = 0; byte < size; byte++)
            planes[byte * plane_bytes + i] = row[i * size + byte];
}

void deflate_chunk(GByteArray *to, Matrix values, int64_t rows, int64_t cols) {
    static const uint8_t ZLIB_HEADER[] = {0x78, 0x01};
    size_t size = type_bytes(values.type), plane_bytes = rows * cols;
    g_autofree uint8_t *planes = g_malloc0(size * plane_bytes);
    for (int64_t row = 0; row < values.rows; row++)
        if (size == 2)
            shuffle_row(planes + row * cols, plane_bytes, matrix_at(values, row, 0), values.cols, 2);
        else
            shuffle_row(planes + row * cols, plane_bytes, matrix_at(values, row, 0), values.cols, 4);
    g_byte_array_append(to, ZLIB_HEADER, sizeof ZLIB_HEADER);
    // Exponents and last digits need different codes.
    for (size_t byte = 0; byte < size; byte++)
        append_blocks(to, planes + byte * plane_bytes, plane_bytes);
    g_byte_array_append(to, DEFLATE_END, sizeof DEFLATE_END);
    uint32_t checksum = GUINT32_TO_BE(isal_adler32(1, planes, size * plane_bytes));
    g_byte_array_append(to, (const uint8_t *)&checksum, sizeof checksum);
}
