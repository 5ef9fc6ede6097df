#include "output/results_file.h"

#include <errno.h>
#include <hdf5.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "cluster/cluster.h"
#include "output/rollback.h"

static const char *path_in_use;

static struct {
    void (*tidy)(void *context);
    void *context;
} before_abort;

void results_file_before_abort(void (*tidy)(void *context), void *context) {
    before_abort.tidy = tidy;
    before_abort.context = context;
}

static _Noreturn void abort_for(const char *reason) {
    if (before_abort.tidy)
        before_abort.tidy(before_abort.context);
    cluster_abort(g_strdup_printf("cannot write %s: %s", path_in_use, reason));
}

static herr_t keep_innermost([[maybe_unused]] unsigned depth, const H5E_error2_t *entry, void *description) {
    if (!*(const char **)description)
        *(const char **)description = entry->desc;
    return 0;
}

static herr_t abort_job(hid_t stack, [[maybe_unused]] void *unused) {
    const char *description = NULL,
               *system = errno == ENOSPC || errno == EDQUOT || errno == EFBIG ? g_strerror(errno) : NULL;
    H5Ewalk2(stack, H5E_WALK_UPWARD, keep_innermost, &description);
    abort_for(system ? system : description);
}

static void abort_on_failure(const char *path) {
    path_in_use = path;
    errno = 0;
    H5Eset_auto2(H5E_DEFAULT, abort_job, NULL);
}

static hid_t text_type(size_t bytes) {
    hid_t type = H5Tcopy(H5T_C_S1);
    H5Tset_size(type, bytes);
    H5Tset_cset(type, H5T_CSET_UTF8);
    return type;
}

static hid_t element_type(const Dataset *dataset) {
    if (dataset->element == ELEMENT_TEXT)
        return text_type(dataset->element_bytes);
    return H5Tcopy(dataset->element == ELEMENT_F32   ? H5T_NATIVE_FLOAT
                   : dataset->element == ELEMENT_F64 ? H5T_NATIVE_DOUBLE
                                                     : H5T_NATIVE_INT32);
}

// A scalar if `count` is 0. Closes `type`.
static void write_attribute(hid_t owner, const char *name, hid_t type, hsize_t count, const void *values) {
    hid_t space = count ? H5Screate_simple(1, &count, NULL) : H5Screate(H5S_SCALAR);
    hid_t attribute = H5Acreate2(owner, name, type, space, H5P_DEFAULT, H5P_DEFAULT);
    H5Awrite(attribute, type, values);
    H5Aclose(attribute);
    H5Sclose(space);
    H5Tclose(type);
}

static void describe(hid_t stored, const Dimension *dimensions, const char *units) {
    const char *labels[DIMENSIONS_MAX];
    int count = 0;
    for (; dimensions[count].name; count++)
        labels[count] = dimensions[count].name;
    write_attribute(stored, "DIMENSION_LABELS", text_type(H5T_VARIABLE), count, labels);
    if (units)
        write_attribute(stored, "units", text_type(H5T_VARIABLE), 0, &units);
}

static void write_dataset(hid_t file, const Dataset *dataset, hid_t links, hid_t creation, hid_t transfer) {
    hsize_t sizes[DIMENSIONS_MAX] = {0}, first[DIMENSIONS_MAX] = {0}, counts[DIMENSIONS_MAX] = {0};
    int count = 0, split = 0; // the longest dimension is cut into slabs
    for (; dataset->dimensions[count].name; count++) {
        sizes[count] = counts[count] = dataset->dimensions[count].size;
        split = sizes[count] > sizes[split] ? count : split;
    }
    first[split] = sizes[split] * cluster_rank() / cluster_size();
    counts[split] = sizes[split] * (cluster_rank() + 1) / cluster_size() - first[split];

    hid_t type = element_type(dataset), space = H5Screate_simple(count, sizes, NULL);
    hid_t stored = H5Dcreate2(file, dataset->path, type, space, links, creation, H5P_DEFAULT);
    // A rank with an empty slab must still take part.
    if (counts[split])
        H5Sselect_hyperslab(space, H5S_SELECT_SET, first, NULL, counts, NULL);
    else
        H5Sselect_none(space);
    H5Dwrite(stored, type, space, space, transfer, dataset->data);
    describe(stored, dataset->dimensions, dataset->units);
    H5Dclose(stored);
    H5Sclose(space);
    H5Tclose(type);
}

void results_file_write(const char *path, const Results *results, json_t *attributes) {
    abort_on_failure(path);
    hid_t access = H5Pcreate(H5P_FILE_ACCESS), links = H5Pcreate(H5P_LINK_CREATE);
    hid_t creation = H5Pcreate(H5P_DATASET_CREATE), transfer = H5Pcreate(H5P_DATASET_XFER);
    H5Pset_fapl_mpio(access, MPI_COMM_WORLD, MPI_INFO_NULL);
    H5Pset_all_coll_metadata_ops(access, true);
    H5Pset_coll_metadata_write(access, true);
    H5Pset_create_intermediate_group(links, true);
    H5Pset_fill_time(creation, H5D_FILL_TIME_NEVER);
    H5Pset_dxpl_mpio(transfer, H5FD_MPIO_COLLECTIVE);

    hid_t file = results->is_streamed ? H5Fopen(path, H5F_ACC_RDWR, access)
                                      : H5Fcreate(path, H5F_ACC_TRUNC, H5P_DEFAULT, access);
    const char *name;
    json_t *value;
    json_object_foreach(attributes, name, value) {
        if (json_is_string(value))
            write_attribute(file, name, text_type(H5T_VARIABLE), 0, &(const char *){json_string_value(value)});
        else
            write_attribute(file, name, H5Tcopy(H5T_NATIVE_INT64), 0, &(int64_t){json_integer_value(value)});
    }
    for (guint i = 0; i < results->datasets->len; i++)
        write_dataset(file, &g_array_index(results->datasets, Dataset, i), links, creation, transfer);
    H5Fflush(file, H5F_SCOPE_GLOBAL);
    H5Fclose(file);
    const hid_t lists[] = {access, links, creation, transfer};
    for (size_t i = 0; i < G_N_ELEMENTS(lists); i++)
        H5Pclose(lists[i]);
    H5Eset_auto2(H5E_DEFAULT, NULL, NULL);
}

struct ResultsStream {
    char *path;
    hid_t file;
    int descriptor;
    GHashTable *datasets; // hid_t by path
    GArray *chunks;       // of Extent: where some of them lie
};

static void close_dataset(void *dataset) {
    H5Dclose(*(hid_t *)dataset);
    g_free(dataset);
}

// With the POSIX driver, which unlike MPI-IO reports every failed write. The folder has a lock already.
ResultsStream *results_stream_open(const char *path, GVariant *saved) {
    enum { METADATA_BLOCK = 1 << 16 }; // few and large, so that most chunks lie end to end
    GArray *chunks = saved ? rollback_restore(path, saved) : g_array_new(FALSE, FALSE, sizeof(Extent));
    if (!chunks)
        return NULL;
    ResultsStream *stream = g_new(ResultsStream, 1);
    *stream = (ResultsStream){.path = g_strdup(path),
                              .chunks = chunks,
                              .datasets = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, close_dataset)};
    abort_on_failure(stream->path);
    hid_t access = H5Pcreate(H5P_FILE_ACCESS);
    H5Pset_fapl_sec2(access);
    H5Pset_file_locking(access, false, true);
    H5Pset_meta_block_size(access, METADATA_BLOCK);
    H5Pset_small_data_block_size(access, 0);
    stream->file = saved ? H5Fopen(path, H5F_ACC_RDWR, access) : H5Fcreate(path, H5F_ACC_TRUNC, H5P_DEFAULT, access);
    void *handle;
    H5Fget_vfd_handle(stream->file, access, &handle);
    stream->descriptor = *(int *)handle;
    H5Pclose(access);
    return stream;
}

// IEEE's binary16, for which HDF5 has no name before 1.14.4.
static hid_t half_type(void) {
    hid_t type = H5Tcopy(H5T_IEEE_F32LE);
    H5Tset_fields(type, 15, 10, 5, 0, 10);
    H5Tset_size(type, 2);
    H5Tset_ebias(type, 15);
    return type;
}

void results_stream_add(ResultsStream *stream, const char *path, NumberType type, const char *units,
                        const Dimension *dimensions, int64_t chunk_rows, int64_t chunk_cols) {
    hsize_t sizes[DIMENSIONS_MAX], chunk[DIMENSIONS_MAX];
    int count = 0;
    for (; dimensions[count].name; count++) {
        sizes[count] = dimensions[count].size;
        chunk[count] = !dimensions[count + 1].name ? chunk_cols : !dimensions[count + 2].name ? chunk_rows : 1;
    }
    hid_t links = H5Pcreate(H5P_LINK_CREATE), creation = H5Pcreate(H5P_DATASET_CREATE);
    H5Pset_create_intermediate_group(links, true);
    H5Pset_chunk(creation, count, chunk);
    H5Pset_shuffle(creation);
    H5Pset_deflate(creation, 1);
    hid_t element = type == TYPE_F16 ? half_type() : H5Tcopy(H5T_IEEE_F32LE),
          space = H5Screate_simple(count, sizes, NULL);
    hid_t stored = H5Dcreate2(stream->file, path, element, space, links, creation, H5P_DEFAULT);
    describe(stored, dimensions, units);
    H5Dclose(stored);
    H5Sclose(space);
    H5Tclose(element);
    H5Pclose(creation);
    H5Pclose(links);
}

void results_stream_put(ResultsStream *stream, const char *path, const int64_t corner[DIMENSIONS_MAX],
                        const GByteArray *chunk) {
    hsize_t offset[DIMENSIONS_MAX];
    for (int i = 0; i < DIMENSIONS_MAX; i++)
        offset[i] = corner[i];
    abort_on_failure(stream->path); // a thread-safe HDF5 has a handler for each thread
    if (!g_hash_table_contains(stream->datasets, path))
        g_hash_table_insert(stream->datasets, g_strdup(path),
                            g_memdup2(&(hid_t){H5Dopen2(stream->file, path, H5P_DEFAULT)}, sizeof(hid_t)));
    haddr_t start, end;
    H5Fget_eoa(stream->file, &start);
    H5Dwrite_chunk(*(hid_t *)g_hash_table_lookup(stream->datasets, path), H5P_DEFAULT, 0, offset, chunk->len,
                   chunk->data);
    H5Fget_eoa(stream->file, &end);
    // Otherwise some of the growth is metadata.
    if (end - start == chunk->len)
        rollback_add_bulk(stream->chunks, (Extent){start, end});
}

static void sync_stream(const ResultsStream *stream) {
    abort_on_failure(stream->path);
    H5Fflush(stream->file, H5F_SCOPE_GLOBAL);
    if (fsync(stream->descriptor) != 0)
        abort_for(g_strerror(errno));
}

GVariant *results_stream_save(ResultsStream *stream) {
    sync_stream(stream);
    GVariant *saved = rollback_save(stream->descriptor, stream->chunks);
    if (!saved)
        abort_for(g_strerror(errno));
    return saved;
}

void results_stream_start_writeback(const ResultsStream *stream) {
    file_start_writeback(stream->descriptor);
}

int64_t results_stream_close(ResultsStream *stream) {
    g_hash_table_unref(stream->datasets);
    g_array_unref(stream->chunks);
    sync_stream(stream);
    hsize_t bytes;
    H5Fget_filesize(stream->file, &bytes);
    H5Fclose(stream->file);
    H5Eset_auto2(H5E_DEFAULT, NULL, NULL);
    g_free(stream->path);
    g_free(stream);
    return (int64_t)bytes;
}

// Through the MPI-IO driver, which takes no lock: some cluster file systems would refuse one.
static hid_t open_alone(const char *path) {
    H5Eset_auto2(H5E_DEFAULT, NULL, NULL);
    hid_t access = H5Pcreate(H5P_FILE_ACCESS);
    H5Pset_fapl_mpio(access, MPI_COMM_SELF, MPI_INFO_NULL);
    hid_t file = H5Fopen(path, H5F_ACC_RDONLY, access);
    H5Pclose(access);
    return file;
}

static bool read_values(void *values, hid_t file, const Dataset *dataset, int64_t count) {
    hid_t type = element_type(dataset), stored = H5Dopen2(file, dataset->path, H5P_DEFAULT),
          space = H5Dget_space(stored);
    bool read = H5Sget_simple_extent_npoints(space) == count &&
                H5Dread(stored, type, H5S_ALL, H5S_ALL, H5P_DEFAULT, values) >= 0;
    H5Sclose(space);
    H5Dclose(stored);
    H5Tclose(type);
    return read;
}

bool results_file_verify(const char *path, const Results *results, GError **error) {
    hid_t file = open_alone(path);
    bool whole = file >= 0;
    for (guint i = 0; whole && i < results->datasets->len; i++) {
        const Dataset *dataset = &g_array_index(results->datasets, Dataset, i);
        size_t bytes = dataset_bytes(dataset);
        g_autofree void *found = g_malloc0(bytes);
        whole = read_values(found, file, dataset, (int64_t)(bytes / dataset->element_bytes)) &&
                memcmp(found, dataset->data, bytes) == 0;
    }
    H5Fclose(file);
    return whole || fail_run(error, "%s does not read back as it was written; is the disk full?", path);
}

bool results_file_read(void *values, const char *path, const char *name, Element element, int64_t count,
                       GError **error) {
    hid_t file = open_alone(path);
    if (file < 0)
        return fail_input(error, "cannot read %s: it is missing, damaged or not an HDF5 file", path);
    bool read = read_values(values, file, &(Dataset){.path = (char *)name, .element = element}, count);
    H5Fclose(file);
    return read || fail_input(error, "%s has no %s of the shape that summary.json implies", path, name);
}
