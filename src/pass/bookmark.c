#include "pass/bookmark.h"

#include <string.h>

#include "kernels/arena.h"

enum { CARRIED = G_N_ELEMENTS(((Bookmark *)0)->carried) };

bool bookmark_save(Bookmark mark, Place place, const Part *notes, size_t note_count, GError **error) {
    if (!mark.key)
        return true;
    g_autoptr(GPtrArray) copies = g_ptr_array_new_with_free_func(g_free);
    g_autoptr(GArray) parts = g_array_new(FALSE, FALSE, sizeof(Part));
    g_array_append_vals(parts, &(Part){&place, sizeof place}, 1);
    for (const Matrix *matrix = mark.carried; matrix < mark.carried + CARRIED && matrix->rows; matrix++) {
        void *host = matrix->data;
        if (mark.device && mark.device->is_gpu) {
            g_ptr_array_add(copies, host = g_malloc(matrix_bytes(*matrix)));
            mark.device->ops.download(mark.device, host, matrix->data, matrix_bytes(*matrix));
        }
        g_array_append_vals(parts, &(Part){host, matrix_bytes(*matrix)}, 1);
    }
    g_array_append_vals(parts, notes, note_count);
    journal_note_draft(mark.key);
    // What a failed device holds must not outlive the run.
    return (!mark.device || device_finish(mark.device, error)) &&
           journal_put_parts(mark.key, (const Part *)parts->data, parts->len, error);
}

Place bookmark_load(Bookmark mark, GBytes **notes) {
    Place place = {0};
    g_autoptr(GBytes) record = journal_get(mark.key);
    if (!record ||
        g_bytes_get_size(record) < sizeof place + matrix_bytes(mark.carried[0]) + matrix_bytes(mark.carried[1]))
        return place;
    const char *content = g_bytes_get_data(record, NULL);
    size_t offset = sizeof place;
    memcpy(&place, content, sizeof place);
    if (place.step < 1 || place.step > mark.last_step)
        return (Place){0};
    for (const Matrix *matrix = mark.carried; matrix < mark.carried + CARRIED && matrix->rows; matrix++) {
        if (mark.device)
            mark.device->ops.upload(mark.device, matrix->data, content + offset, matrix_bytes(*matrix));
        else
            memcpy(matrix->data, content + offset, matrix_bytes(*matrix));
        offset += matrix_bytes(*matrix);
    }
    if (notes)
        *notes = g_bytes_new_from_bytes(record, offset, g_bytes_get_size(record) - offset);
    journal_note_draft(mark.key);
    return place;
}
