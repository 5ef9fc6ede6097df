#include "output/rollback.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"

// The size, the bulk, and the bytes of each gap around it.
#define SAVED_FORMAT "(t@a(tt)@aay)"

void rollback_add_bulk(GArray *bulk, Extent extent) {
    Extent *last = bulk->len ? &g_array_index(bulk, Extent, bulk->len - 1) : NULL;
    if (last && last->end == extent.start)
        last->end = extent.end;
    else
        g_array_append_val(bulk, extent);
}

static Extent gap_before(const GArray *bulk, guint index, uint64_t size) {
    return (Extent){index ? g_array_index(bulk, Extent, index - 1).end : 0,
                    index < bulk->len ? g_array_index(bulk, Extent, index).start : size};
}

GVariant *rollback_save(int descriptor, const GArray *bulk) {
    struct stat status;
    if (fstat(descriptor, &status) != 0)
        return NULL;
    guint64 size = status.st_size;
    g_auto(GVariantBuilder) gaps = G_VARIANT_BUILDER_INIT(G_VARIANT_TYPE("aay"));
    for (guint i = 0; i <= bulk->len; i++) {
        Extent gap = gap_before(bulk, i, size);
        size_t bytes = gap.end - gap.start;
        g_autofree void *content = g_malloc(bytes);
        if (pread(descriptor, content, bytes, (off_t)gap.start) != (ssize_t)bytes)
            return NULL;
        g_variant_builder_add_value(&gaps, g_variant_new_fixed_array(G_VARIANT_TYPE_BYTE, content, bytes, 1));
    }
    return g_variant_new(SAVED_FORMAT, size,
                         g_variant_new_fixed_array(G_VARIANT_TYPE("(tt)"), bulk->data, bulk->len, sizeof(Extent)),
                         g_variant_builder_end(&gaps));
}

GArray *rollback_restore(const char *path, GVariant *saved) {
    guint64 size;
    g_autoptr(GVariant) extents = NULL, gaps = NULL;
    g_variant_get(saved, SAVED_FORMAT, &size, &extents, &gaps);
    g_autoptr(GArray) bulk = g_array_new(FALSE, FALSE, sizeof(Extent));
    g_array_append_vals(bulk, g_variant_get_data(extents), g_variant_n_children(extents));
    int descriptor = open(path, O_WRONLY | O_CLOEXEC);
    if (descriptor < 0)
        return NULL;
    bool restored = g_variant_n_children(gaps) == bulk->len + 1 && file_cut_back(descriptor, size);
    for (guint i = 0; restored && i <= bulk->len; i++) {
        g_autoptr(GVariant) gap = g_variant_get_child_value(gaps, i);
        restored = pwrite(descriptor, g_variant_get_data(gap), g_variant_get_size(gap),
                          (off_t)gap_before(bulk, i, size).start) == (ssize_t)g_variant_get_size(gap);
    }
    return close(descriptor) == 0 && restored ? g_steal_pointer(&bulk) : NULL;
}
