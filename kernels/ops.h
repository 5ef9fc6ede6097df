// The table of ops that a device fills, and over which every pass is written.
//
// A Matrix or an array that an op takes lies in the device's memory unless it is marked "host"; the structs that
// describe them lie on the host. Widths, strides and offsets are multiples of 8 values, except in `convert`, `score`
// and a product's outputs.
// Products take operands of one type and sum in f32. No op uses floating-point atomics: the same call gives the same
// bits. Ops run in order but may return before they finish, and report failure through `finish`.
#pragma once

#include "base/matrix.h"
#include "kernels/link.h"
#include "kernels/math/activation.h"
#include "kernels/math/attention_matrix.h"
#include "kernels/math/delta.h"
#include "kernels/math/packed_attention.h"
#include "kernels/math/probe.h"
#include "kernels/math/routing.h"
#include "kernels/math/score.h"

typedef struct Device Device;

// A matrix [outputs, inputs] in the layout that its device likes.
typedef struct {
    void *data; // freed with `release`, unless it is a view
    NumberType type;
    int64_t outputs, inputs;
    bool is_view; // of the weights that it is the transpose of
    // Experts are several such matrices, each so many bytes after the last.
    int groups;
    size_t group_bytes;
} Weights;

typedef struct {
    const float *weight; // [cols]
    const float *bias;   // [cols], or NULL
    float epsilon;
    bool centred; // LayerNorm rather than RMSNorm
} Norm;

// Value i of a head turns with value i + table.cols / 2; values from table.cols on pass through.
typedef struct {
    Matrix table;             // f32 [position, cosines then sines], of any even width
    const int32_t *positions; // [rows]
    int head_size;
    const float *norm_weight; // [head_size] for an RMSNorm of each head before it turns, or NULL
    float norm_epsilon;
    float cosine_factor, sine_factor; // on the table; opposite signs turn back
    // Instead the last table.cols values of a head turn, each pair of neighbours together. There is then no norm.
    bool interleaved;
} Rope;

// Causal attention of one sequence. Query row r has position start + r; key row p has position p. All matrices have
// one type. A key's age is the query's position minus its own.
typedef struct {
    Matrix out, queries;               // [rows, heads * head_size]
    Matrix keys, values;               // [start + rows, kv_heads * head_size]
    Matrix recent_keys, recent_values; // read in their place at ages under `recent`
    float *log_sum_exp;                // [rows, heads] of the scaled scores, or NULL
    int64_t start;
    int head_size; // a multiple of 8, up to HEAD_SIZE_MAX
    int recent;
    int window;  // only ages under it are read; 0 for no limit
    float scale; // above 0
} Attention;

// The gradients of an attention call that has run with start 0, a log_sum_exp, and recent keys and values equal to
// the others. All but `out` are f32, shaped as what they are the gradient of, and apart from every input.
typedef struct {
    Matrix out; // given
    Matrix queries;
    Matrix keys, values;         // through all reads
    Matrix far_keys, far_values; // through the reads at ages from `recent` on
} AttentionGradients;

// Stores each head's vector in its format and reads it back.
typedef struct {
    Matrix out;            // any type; may be `in`
    Matrix in;             // f32 [rows, heads * head_size]
    const Format *formats; // [heads]
    int head_size;
    bool difference;     // gives what is read back minus `in`
    int64_t start;       // the position of row 0
    const float *scales; // [SCALES_MAX], for all heads; NULL if no format needs them
    bool keys;           // rather than values
    bool waited;         // in the recent window, whose rounding comes first
} Quantize;

// The attention of a packed layer's last token. Each KV head has one cell of keys, and an equal share of those of
// values.
typedef struct {
    PackedLayer layer;
    Matrix out;     // any type [1, heads * packed_value_parts * size]
    Matrix queries; // f32 [1, heads * packed_key_parts * size]
    int heads;
    float scale;     // above 0
    NumberType type; // that operands may be rounded to
    Rope rope;       // for keys that are held before RoPE; only its table and `interleaved` are read
} PackedAttention;

// A gated DeltaNet layer between its projections, as math/delta.h defines it, on consecutive rows of one sequence.
typedef struct {
    Matrix out; // any type [rows, value_heads * value_size]
    Matrix in;  // f32 [rows, delta_in_cols]; its padding is ignored
    const DeltaRule *rule;
    float *state;  // [delta_state_floats], carried from call to call; not read when `start` is 0
    int64_t start; // the position of row 0
    void *work;    // delta_work_bytes, aligned as `allocate` gives them
} Delta;

// Chooses each row's experts, as math/routing.h defines it.
typedef struct {
    Matrix logits;    // f32 [rows, experts or more]
    int32_t *choices; // [rows, chosen], rising in each row
    float *weights;   // [rows, chosen]
    RoutingRule rule;
} Route;

// Adds weighted rows of `in` to each row of `out`, one term after another.
typedef struct {
    Matrix out, in; // f32
    int terms;
    // [out rows, terms]: each term's row of `in`, plus `first_place`. Terms that lie outside `in` are left out. NULL
    // numbers the terms in order.
    const int32_t *places;
    int64_t first_place;
    const float *weights; // [out rows, terms], or NULL for ones
    bool accumulate;      // or else the sums start at zero
} RowSum;

typedef struct {
    // NULL if memory is short. `release` accepts NULL.
    void *(*allocate)(Device *device, size_t bytes);
    void (*release)(Device *device, void *memory);
    // The host's side may be used again as soon as these return.
    void (*upload)(Device *device, void *to, const void *host_from, size_t bytes);
    void (*download)(Device *device, void *host_to, const void *from, size_t bytes);
    // A CPU gives what was free when it was first asked, since its heap keeps what passes release.
    size_t (*free_bytes)(Device *device);
    // As math/checksum.h defines it. It waits for the device.
    uint64_t (*checksum)(Device *device, const uint64_t *words, int64_t count);
    // Waits for all ops. Gives the device's first failure, or NULL.
    const char *(*finish)(Device *device);
    void (*close)(Device *device);

    // Stacks host matrices of any type and alignment, rounded to `type`. The data is NULL if memory is short.
    Weights (*pack)(Device *device, const Matrix *host_parts, int part_count, NumberType type);

    // For products with the transposed matrix, whose inputs must be a multiple of 8 too. The data is NULL likewise. A
    // view cannot be transposed again.
    Weights (*transpose)(Device *device, const Weights *weights);

    void (*convert)(Device *device, Matrix out, Matrix in);
    // out (+)= in weights^T + bias. `in` has the weights' type, or on a CPU may be f32 beside bf16 weights. `out` has
    // in's type or f32, as it must to accumulate. `bias` is [outputs] or NULL. The inputs are a multiple of 8; the
    // outputs are any number.
    void (*matmul)(Device *device, Matrix out, Matrix in, const Weights *weights, const float *bias, bool accumulate);
    // In `norm` and `rope`, `in` is f32 and `out` has any type. `rope` may work in place.
    void (*norm)(Device *device, Matrix out, Matrix in, const Norm *norm);
    void (*rope)(Device *device, Matrix out, Matrix in, const Rope *rope);
    // If `in` is twice as wide as `out`, its activated left half gates its right half. It is f32 or has out's type.
    void (*activate)(Device *device, Matrix out, Matrix in, Activation activation);
    void (*quantize)(Device *device, const Quantize *call);
    void (*attention)(Device *device, const Attention *call);
    void (*attention_matrix)(Device *device, const AttentionMatrix *call);
    // Adds the f32 logits of tokens from `first_token` on to each row's score, which starts afresh at token 0.
    // `reference` has the same shape and may be the same matrix. `scores` and `targets` are [rows].
    void (*score)(Device *device, Score *scores, Matrix logits, Matrix reference, const int32_t *targets,
                  int32_t first_token);
    // Fills [rows, heads] with the dot product of each head of two matrices of one type.
    void (*head_dots)(Device *device, float *out, Matrix a, Matrix b, int head_size);

    // The backward pass. Only activations get gradients.
    // The gradient of math/probe.h times `scale`, from whole rows of f32 logits and [rows] keys. `out` has any type,
    // and its width is the logits' rounded up to 8, with zeros in the added columns.
    void (*probe)(Device *device, Matrix out, Matrix logits, const uint32_t *keys, float scale);
    // All f32. Without `accumulate`, the two gradients may be the same matrix.
    void (*norm_backward)(Device *device, Matrix in_gradient, Matrix out_gradient, Matrix in, const Norm *norm,
                          bool accumulate);
    // `out_gradient` has in's type, which is f32 or in_gradient's.
    void (*activate_backward)(Device *device, Matrix in_gradient, Matrix out_gradient, Matrix in,
                              Activation activation);
    void (*attention_backward)(Device *device, const Attention *call, const AttentionGradients *gradients);

    // All f32; `out` may be `in`. Forwards it limits in's magnitudes. Backwards `out` holds a gradient, which becomes
    // zero where `in` is beyond the limit.
    void (*clip)(Device *device, Matrix out, Matrix in, float limit, bool backward);

    // As `pack`, for matrices of one shape, each with as many parts as the others. `transpose` turns each of them.
    Weights (*pack_groups)(Device *device, const Matrix *host_parts, int part_count, NumberType type, int groups);
    // As `matmul`, with group g's weights for the rows from host_starts[g] up to host_starts[g + 1]. The outputs are a
    // multiple of 8.
    void (*matmul_groups)(Device *device, Matrix out, Matrix in, const Weights *weights, const int32_t *host_starts);
    void (*route)(Device *device, const Route *call);
    // For a call that has run. `places` is [rows, chosen], and says where each weight's gradient is, or is negative if
    // that is zero. Columns after the experts' become zero.
    void (*route_backward)(Device *device, Matrix logit_gradients, const float *weight_gradients, const int32_t *places,
                           const Route *call);
    // Row r of `out` becomes row sources[r] of `in`. Both have any type.
    void (*gather)(Device *device, Matrix out, Matrix in, const int32_t *sources);
    void (*add_rows)(Device *device, const RowSum *call);

    // Never falls as the rows grow.
    size_t (*delta_work_bytes)(Device *device, const DeltaRule *rule, int64_t rows, bool backward);
    // A device may round the operands of its products to out's type, and in the backward pass to 16 significant bits.
    void (*delta)(Device *device, const Delta *call);
    // For a whole sequence: `start` is 0, and `out` and `state` are unused. It computes again what it needs. Both
    // gradients are f32, and the padding's is zero.
    void (*delta_backward)(Device *device, Matrix in_gradient, Matrix out_gradient, const Delta *call);

    // The packed cache of math/packed.h. Its vectors are those after a fitted format's transform.
    // Adds the last in.rows of the layer's tokens. `in` is f32 [rows, cells * size].
    void (*packed_append)(Device *device, const PackedLayer *layer, Matrix in);
    // Fills f32 [rows, cells * size] with the held positions from `first` on.
    void (*packed_read)(Device *device, Matrix out, const PackedLayer *layer, int64_t first);
    void (*packed_attention)(Device *device, const PackedAttention *call);
} Ops;

// A back end's own state follows this in a larger struct.
struct Device {
    Ops ops;
    char name[128];
    bool is_gpu;
    NumberType fastest_type;
    int64_t chunk_rows; // rows that row-wise ops should get at a time
    int64_t chunk_vocabulary;
    // A second device on the same memory, through which one thread may load weights while another computes. It has
    // `pack_groups`, `transpose`, `upload` and `finish`, and takes no memory: weights go to its `landing`, or are only
    // described if that is NULL.
    Device *loader;
    void *landing;
    char uuid[16];    // of a GPU
    const Link *link; // NULL on a CPU
};

// A loader's `allocate`.
static inline void *device_landing(Device *loader, [[maybe_unused]] size_t bytes) {
    return loader->landing;
}

// The one symbol of the CUDA plug-in. It takes visible GPU number `local_rank` modulo their count, or gives NULL and
// fills `failure`.
typedef Device *CudaOpen(int local_rank, char *failure, size_t failure_size);
#define CUDA_OPEN_SYMBOL "kvcal_cuda_open"
