// libkvcal: a KV cache in host memory, packed as a kvcal plan or arm says.
//
// Any number of threads may share an arm. A cache takes one thread at a time.
// Keys and values are f32 [token, head, value]. Keys and queries are given and read after RoPE.
#ifndef KVCAL_H
#define KVCAL_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#pragma GCC visibility push(default)

// Bad input changes no cache. A call that fails sets the handle that it would have made to NULL.
typedef enum { KVCAL_OK, KVCAL_FAILED, KVCAL_BAD_INPUT } KvcalStatus;

// The cause of this thread's last failure, in one line. It lasts until the next.
const char *kvcal_error(void);

const char *kvcal_version(void);

// Runs the code of a plug-in, as kvcal_plugin.h defines it. A process can have one.
KvcalStatus kvcal_load_plugin(const char *path);

// A format for each head's keys and values in one model, with their tables.
typedef struct KvcalArm KvcalArm;

// `config_json` is the text of the model's config.json. `name` is written as in kvcal-mpi's --arms: "plan:DIR",
// "q8_0/q4_0", "q4_g32_rot+sinks4+recent32".
KvcalStatus kvcal_arm_open(KvcalArm **arm, const char *config_json, const char *name);

// Its caches stay usable. Accepts NULL.
void kvcal_arm_close(KvcalArm *arm);

// All zero for a layer that caches no keys and values. A width is the floats of one token.
typedef struct {
    int head_size, key_width, value_width, query_width, out_width;
    int window; // the last tokens that a sliding layer holds; 0 if it holds all
    int latent; // 1 if the keys are latent attention's rotary key, and the values its latent
} KvcalLayer;

int kvcal_arm_layer_count(const KvcalArm *arm);
KvcalStatus kvcal_arm_layer(const KvcalArm *arm, int layer, KvcalLayer *shape);

// One sequence. Each layer counts its own tokens, from position 0.
typedef struct KvcalCache KvcalCache;

// With room for `tokens`, which may be 0. It grows when it must.
KvcalStatus kvcal_cache_open(KvcalCache **cache, KvcalArm *arm, int64_t tokens);
KvcalStatus kvcal_cache_copy(KvcalCache **copy, const KvcalCache *cache);

// Accepts NULL.
void kvcal_cache_close(KvcalCache *cache);

// Of the buffers that hold its keys and values.
int64_t kvcal_cache_bytes(const KvcalCache *cache);

KvcalStatus kvcal_append(KvcalCache *cache, int layer, const float *keys, const float *values, int64_t tokens);

// The layer's last `tokens`, as the query of the last one reads them.
KvcalStatus kvcal_read(KvcalCache *cache, int layer, float *keys, float *values, int64_t tokens);

// The attention of the layer's last token, straight from the packed bytes. With latent attention a head's query is for
// the rotary key and then for the latent, and its result is a mixed latent.
KvcalStatus kvcal_attend(KvcalCache *cache, int layer, float *out, const float *query);

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif

#endif
