// The tensors of a model folder: safetensors or PyTorch's files, single or sharded. They stay mapped; only one whose
// rows are not dense is copied.
#pragma once

#include "base/json.h"
#include "base/matrix.h"

typedef struct Checkpoint Checkpoint;

// `folder` may also be a lone checkpoint's file.
Checkpoint *checkpoint_open(const char *folder, GError **error);
Checkpoint *checkpoint_open_file(const char *folder, const char *file, GError **error);
void checkpoint_close(Checkpoint *checkpoint);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(Checkpoint, checkpoint_close)

bool checkpoint_has(const Checkpoint *checkpoint, const char *name);
bool checkpoint_has_type(const Checkpoint *checkpoint, const char *name, const char *type);

// Borrowed; NULL if there is no such tensor.
json_t *checkpoint_shape_of(const Checkpoint *checkpoint, const char *name);

// A view of the tensor, which must be [rows, cols], or [cols] if `rows` is 0.
bool checkpoint_tensor(const Checkpoint *checkpoint, Matrix *view, const char *name, int64_t rows, int64_t cols,
                       GError **error);

// The same for a shape as a header holds it. The view's columns are all dimensions after the first, or the only one.
bool checkpoint_shaped_tensor(const Checkpoint *checkpoint, Matrix *view, const char *name, json_t *shape,
                              GError **error);

// The values of a [rows, cols] tensor that has one byte for each.
bool checkpoint_bytes(const Checkpoint *checkpoint, const uint8_t **bytes, const char *name, int64_t rows, int64_t cols,
                      GError **error);

// [rows, cols], or [cols] if `rows` is 0, as a header holds it.
json_t *checkpoint_shape(int64_t rows, int64_t cols);

// Takes a tensor's pages out of this process, until they are read again. The system may keep them in its cache.
void checkpoint_let_go(const Checkpoint *checkpoint, const void *data, size_t bytes);

size_t checkpoint_file_bytes(const Checkpoint *checkpoint);

// By each file's path, an object with its tensors' names as keys.
json_t *checkpoint_shards(const Checkpoint *checkpoint);

// Changes when a file is written again: the names, sizes and times of the files.
const char *checkpoint_stamp(const Checkpoint *checkpoint);
