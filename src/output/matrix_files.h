// The files that `extract` fills while it runs, on rank 0: results.h5's large datasets, and the npz files of matrices.
#pragma once

#include "output/folder.h"
#include "output/layer_stack.h"

typedef struct MatrixFiles MatrixFiles;

// `stacks` is an array of LayerStack, which must outlive the files.
MatrixFiles *matrix_files_open(const ResultFolder *folder, const GArray *stacks, bool with_npz);
void matrix_files_close(MatrixFiles *files);

// Between layers: waits for the disk, and gives what resuming needs. That is NULL if the files are gone or cut short.
GBytes *matrix_files_save(MatrixFiles *files, GError **error);
MatrixFiles *matrix_files_resume(const ResultFolder *folder, const GArray *stacks, GBytes *saved);

// Where a parcel belongs. `layer` and `head` count the chosen ones.
typedef struct {
    const LayerStack *stack;
    int layer, head;
    RowBlock block;
} Address;

// Takes over the parcel, and writes it while the caller goes on. A layer's come in order of head, then row.
void matrix_files_put_attention(MatrixFiles *files, Address address, GPtrArray *parcel);

// `logits` is f32 [queries, experts] on the host, without gaps.
void matrix_files_put_router(MatrixFiles *files, const LayerStack *stack, int layer, Matrix logits);

// Of what has been put so far.
bool matrix_files_check(MatrixFiles *files, GError **error);

// Waits for the disk, and adds the files' sizes to the summary.
bool matrix_files_finish(MatrixFiles *files, Results *results, GError **error);
