// Cache formats of your own, for `kvcal-mpi --plugin` and kvcal_load_plugin. A plug-in is a shared library that defines
// `kvcal_plugin`. It links against nothing of kvcal's.
#ifndef KVCAL_PLUGIN_H
#define KVCAL_PLUGIN_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define KVCAL_PLUGIN_VERSION 1

// A group of consecutive values of one head's vector is stored as a code for each value and one header. kvcal keeps
// only the low `code_bits` of a code and `header_bits` of the header, so the format holds no more than it declares.
//
// Many threads call both functions at once. Their results must depend on their arguments alone.
typedef struct {
    const char *name; // a lower-case letter, then such letters, digits and underscores
    int group;        // values in a group, up to 256; 0 for the head size
    int code_bits;    // 1 to 8
    int header_bits;  // 0 to 32
    // Fills `codes` and gives the header.
    uint32_t (*encode)(uint8_t *codes, const float *values, int count);
    void (*decode)(float *values, const uint8_t *codes, uint32_t header, int count);
} KvcalFormat;

typedef struct {
    int version; // KVCAL_PLUGIN_VERSION
    int format_count;
    const KvcalFormat *formats;
} KvcalPlugin;

__attribute__((visibility("default"))) extern const KvcalPlugin kvcal_plugin;

#ifdef __cplusplus
}
#endif

#endif
