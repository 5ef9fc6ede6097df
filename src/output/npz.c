// The records are those of PKWARE's APPNOTE.TXT. All are in their ZIP64 form, since sizes are not known in advance.
#include "output/npz.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>
#include <zlib.h>

#include "base/file.h"

enum { ZIP64_VERSION = 45, METHOD_DEFLATE = 8, FIRST_DATE = 1 << 5 | 1, ZIP64_FIELD = 1 };
enum { LOCAL_HEADER = 0x04034B50, DIRECTORY_HEADER = 0x02014B50, END = 0x06054B50 };
enum { ZIP64_END = 0x06064B50, ZIP64_LOCATOR = 0x07064B50, ZIP64_END_REST = 44 };

// The size, the members and their directory.
#define NPZ_SAVED_FORMAT "(tt@ay)"

static const uint64_t SEE_ZIP64 = UINT64_MAX;

typedef struct {
    char *name; // NULL between members
    uint64_t offset, plain_bytes, bytes;
    uint32_t crc;
} Member;

struct Npz {
    char *path;
    int descriptor, failure; // an errno
    uint64_t size, member_count;
    Member member;
    GByteArray *directory;
};

static Npz *open_file(const char *path, int flags) {
    Npz *npz = g_new(Npz, 1);
    *npz = (Npz){.path = g_strdup(path), .directory = g_byte_array_new()};
    npz->descriptor = open(path, O_WRONLY | O_CLOEXEC | flags, 0666);
    npz->failure = npz->descriptor < 0 ? errno : 0;
    return npz;
}

Npz *npz_create(const char *path) {
    return open_file(path, O_CREAT | O_TRUNC);
}

Npz *npz_resume(const char *path, GVariant *saved) {
    g_autoptr(Npz) npz = open_file(path, 0);
    g_autoptr(GVariant) directory = NULL;
    g_variant_get(saved, NPZ_SAVED_FORMAT, &npz->size, &npz->member_count, &directory);
    g_byte_array_append(npz->directory, g_variant_get_data(directory), g_variant_get_size(directory));
    return !npz->failure && file_cut_back(npz->descriptor, npz->size) ? g_steal_pointer(&npz) : NULL;
}

void npz_free(Npz *npz) {
    if (!npz)
        return;
    if (npz->descriptor >= 0)
        close(npz->descriptor);
    g_byte_array_unref(npz->directory);
    g_free(npz->member.name);
    g_free(npz->path);
    g_free(npz);
}

static void write_at(Npz *npz, uint64_t offset, const uint8_t *data, size_t bytes) {
    for (size_t done = 0; done < bytes && !npz->failure;) {
        ssize_t written = pwrite(npz->descriptor, data + done, bytes - done, (off_t)(offset + done));
        npz->failure = written < 0 && errno != EINTR ? errno : 0;
        done += MAX(written, 0);
    }
    npz->size = MAX(npz->size, offset + bytes);
}

static void put(GByteArray *record, int bytes, uint64_t number) {
    g_byte_array_append(record, (const uint8_t *)&(uint64_t){GUINT64_TO_LE(number)}, bytes);
}

static void put_header(GByteArray *record, const Member *member, bool in_directory) {
    int field_bytes = in_directory ? 24 : 16;
    put(record, 4, in_directory ? DIRECTORY_HEADER : LOCAL_HEADER);
    if (in_directory)
        put(record, 2, ZIP64_VERSION); // of the writer
    put(record, 2, ZIP64_VERSION);
    put(record, 2, 0); // flags
    put(record, 2, METHOD_DEFLATE);
    put(record, 2, 0); // midnight
    put(record, 2, FIRST_DATE);
    put(record, 4, member->crc);
    put(record, 8, SEE_ZIP64); // both sizes
    put(record, 2, strlen(member->name));
    put(record, 2, 4 + field_bytes);
    if (in_directory) {
        put(record, 4, 0);         // no comment, first disk
        put(record, 6, 0);         // attributes
        put(record, 4, SEE_ZIP64); // the offset
    }
    g_byte_array_append(record, (const uint8_t *)member->name, strlen(member->name));
    put(record, 2, ZIP64_FIELD);
    put(record, 2, field_bytes);
    put(record, 8, member->plain_bytes);
    put(record, 8, member->bytes);
    if (in_directory)
        put(record, 8, member->offset);
}

static void write_local_header(Npz *npz) {
    g_autoptr(GByteArray) header = g_byte_array_new();
    put_header(header, &npz->member, false);
    write_at(npz, npz->member.offset, header->data, header->len);
}

static void end_member(Npz *npz) {
    if (!npz->member.name)
        return;
    write_at(npz, npz->size, DEFLATE_END, sizeof DEFLATE_END);
    npz->member.bytes += sizeof DEFLATE_END;
    write_local_header(npz);
    put_header(npz->directory, &npz->member, true);
    npz->member_count++;
    g_clear_pointer(&npz->member.name, g_free);
    file_start_writeback(npz->descriptor);
}

void npz_add_strip(Npz *npz, const Strip *strip) {
    write_at(npz, npz->size, strip->blocks, strip->bytes);
    npz->member.crc = crc32_combine(npz->member.crc, strip->crc, (z_off_t)strip->plain_bytes);
    npz->member.plain_bytes += strip->plain_bytes;
    npz->member.bytes += strip->bytes;
}

void npz_add_values(Npz *npz, const void *values, size_t bytes) {
    g_autoptr(GByteArray) strip = g_byte_array_new();
    deflate_strip(strip, values, bytes);
    npz_add_strip(npz, (const Strip *)strip->data);
}

// The header is version 1.0 of numpy.lib.format: magic, length, then a dictionary padded to the alignment.
void npz_start_array(Npz *npz, const char *key, const char *type, const int64_t *shape, int dimensions) {
    enum { PREAMBLE = 10, ALIGNMENT = 64 };
    end_member(npz);
    npz->member = (Member){.name = g_strconcat(key, ".npy", NULL), .offset = npz->size};
    write_local_header(npz);
    g_autoptr(GString) header = g_string_new_len("\x93NUMPY\x01\x00??", PREAMBLE);
    g_string_append_printf(header, "{'descr': '%s', 'fortran_order': False, 'shape': (", type);
    for (int i = 0; i < dimensions; i++)
        g_string_append_printf(header, "%" G_GINT64_FORMAT ", ", shape[i]);
    g_string_append(header, "), }");
    while ((header->len + 1) % ALIGNMENT)
        g_string_append_c(header, ' ');
    g_string_append_c(header, '\n');
    memcpy(header->str + PREAMBLE - 2, &(uint16_t){GUINT16_TO_LE(header->len - PREAMBLE)}, 2);
    npz_add_values(npz, header->str, header->len);
}

static void put_zip64_end(GByteArray *tail, uint64_t members, uint64_t directory_offset, uint64_t directory_bytes) {
    put(tail, 4, ZIP64_END);
    put(tail, 8, ZIP64_END_REST);
    put(tail, 2, ZIP64_VERSION);
    put(tail, 2, ZIP64_VERSION);
    put(tail, 8, 0);       // this disk, and the directory's
    put(tail, 8, members); // on this disk
    put(tail, 8, members);
    put(tail, 8, directory_bytes);
    put(tail, 8, directory_offset);

    put(tail, 4, ZIP64_LOCATOR);
    put(tail, 4, 0); // its disk
    put(tail, 8, directory_offset + directory_bytes);
    put(tail, 4, 1); // disks
}

// `tail` holds the directory.
static void put_end(GByteArray *tail, uint64_t members, uint64_t directory_offset) {
    uint64_t directory_bytes = tail->len;
    if (members) // numpy knows an empty archive by its first bytes
        put_zip64_end(tail, members, directory_offset, directory_bytes);
    put(tail, 4, END);
    put(tail, 4, 0);
    put(tail, 2, MIN(members, UINT16_MAX));
    put(tail, 2, MIN(members, UINT16_MAX));
    put(tail, 4, MIN(directory_bytes, UINT32_MAX));
    put(tail, 4, MIN(directory_offset, UINT32_MAX));
    put(tail, 2, 0); // no comment
}

static void sync_file(Npz *npz) {
    if (!npz->failure && fsync(npz->descriptor) != 0)
        npz->failure = errno;
}

GVariant *npz_save(Npz *npz) {
    end_member(npz);
    sync_file(npz);
    return g_variant_new(NPZ_SAVED_FORMAT, npz->size, npz->member_count,
                         g_variant_new_fixed_array(G_VARIANT_TYPE_BYTE, npz->directory->data, npz->directory->len, 1));
}

int64_t npz_finish(Npz *npz) {
    end_member(npz);
    put_end(npz->directory, npz->member_count, npz->size);
    write_at(npz, npz->size, npz->directory->data, npz->directory->len);
    sync_file(npz);
    return (int64_t)npz->size;
}

bool npz_check(const Npz *npz, GError **error) {
    return !npz->failure || fail_run(error, "cannot write %s: %s", npz->path, g_strerror(npz->failure));
}
