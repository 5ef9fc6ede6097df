// The records and their fields are those of PKWARE's APPNOTE.TXT, sections 4.3 and 4.5.3.
#include "model/zip_directory.h"

#include <stdint.h>
#include <string.h>

enum { LOCAL_BYTES = 30, ENTRY_BYTES = 46, END_BYTES = 22, LOCATOR_BYTES = 20, END64_BYTES = 56, ZIP64_FIELD = 1 };
enum { MAX_MEMBERS = 1 << 20 };

typedef struct {
    const uint8_t *bytes;
    size_t size;
} Archive;

static bool holds(Archive archive, uint64_t offset, uint64_t size) {
    return offset <= archive.size && size <= archive.size - offset;
}

static bool has_record(Archive archive, uint64_t offset, const char *signature, size_t size) {
    return holds(archive, offset, size) && memcmp(archive.bytes + offset, signature, 4) == 0;
}

static uint64_t field(Archive archive, uint64_t offset, size_t size) {
    uint64_t value = 0;
    memcpy(&value, archive.bytes + offset, size);
    return GUINT64_FROM_LE(value);
}

static Archive archive_of(GBytes *bytes) {
    return (Archive){g_bytes_get_data(bytes, NULL), g_bytes_get_size(bytes)};
}

bool zip_has_signature(GBytes *archive) {
    return has_record(archive_of(archive), 0, "PK\3\4", 4);
}

static bool find_directory(uint64_t *offset, uint64_t *count, Archive archive) {
    uint64_t end = archive.size - END_BYTES;
    for (int comment = 0; !has_record(archive, end, "PK\5\6", END_BYTES); comment++, end--)
        if (comment == UINT16_MAX)
            return false;
    *count = field(archive, end + 10, 2);
    *offset = field(archive, end + 16, 4);
    if (!has_record(archive, end - LOCATOR_BYTES, "PK\6\7", LOCATOR_BYTES))
        return true;
    end = field(archive, end - LOCATOR_BYTES + 8, 8);
    if (!has_record(archive, end, "PK\6\6", END64_BYTES))
        return false;
    *count = field(archive, end + 32, 8);
    *offset = field(archive, end + 48, 8);
    return true;
}

// Each of the three that is all ones has its real value in the ZIP64 field.
static void widen(uint64_t values[3], Archive extra) {
    for (uint64_t at = 0; holds(extra, at, 4); at += 4 + field(extra, at + 2, 2)) {
        if (field(extra, at, 2) != ZIP64_FIELD)
            continue;
        for (uint64_t i = 0, next = at + 4; i < 3; i++)
            if (values[i] == UINT32_MAX && holds(extra, next, 8)) {
                values[i] = field(extra, next, 8);
                next += 8;
            }
        return;
    }
}

static bool read_entry(GHashTable *members, Archive archive, uint64_t *cursor) {
    uint64_t at = *cursor, name = at + ENTRY_BYTES;
    if (!has_record(archive, at, "PK\1\2", ENTRY_BYTES))
        return false;
    uint64_t name_size = field(archive, at + 28, 2), extra_size = field(archive, at + 30, 2);
    if (!holds(archive, name, name_size + extra_size))
        return false;
    *cursor = name + name_size + extra_size + field(archive, at + 32, 2);
    enum { FULL_SIZE, STORED_SIZE, LOCAL };
    uint64_t values[] = {field(archive, at + 24, 4), field(archive, at + 20, 4), field(archive, at + 42, 4)};
    widen(values, (Archive){archive.bytes + name + name_size, extra_size});
    uint64_t local = values[LOCAL];
    if (!has_record(archive, local, "PK\3\4", LOCAL_BYTES))
        return false;
    ZipMember member = {local + LOCAL_BYTES + field(archive, local + 26, 2) + field(archive, local + 28, 2),
                        values[STORED_SIZE], !(field(archive, at + 8, 2) & 1) && field(archive, at + 10, 2) == 0};
    return holds(archive, member.offset, member.size) &&
           g_hash_table_insert(members, g_strndup((const char *)archive.bytes + name, name_size),
                               g_memdup2(&member, sizeof member));
}

GHashTable *zip_directory_read(GBytes *archive, GError **error) {
    uint64_t cursor, count;
    if (!find_directory(&cursor, &count, archive_of(archive))) {
        error_set(error, EXIT_BAD_INPUT, "it is truncated: the zip directory is missing; download it again");
        return NULL;
    }
    if (count > MAX_MEMBERS) {
        error_set(error, EXIT_BAD_INPUT, "its zip directory claims more than %d members", MAX_MEMBERS);
        return NULL;
    }
    g_autoptr(GHashTable) members = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, g_free);
    for (uint64_t i = 0; i < count; i++)
        if (!read_entry(members, archive_of(archive), &cursor)) {
            error_set(error, EXIT_BAD_INPUT, "its zip directory is damaged; download it again");
            return NULL;
        }
    return g_steal_pointer(&members);
}
