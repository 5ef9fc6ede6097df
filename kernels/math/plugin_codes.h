// A plug-in's codes, cut to the widths that it declares. Its levels are those codes. Only a CPU can call it.
#pragma once

#include "base/matrix.h"
#include "include/kvcal_plugin.h"

#ifdef __CUDA_ARCH__
SHARED_INLINE uint32_t plugin_encode(float *, int, const KvcalFormat *) {
    return 0;
}

SHARED_INLINE void plugin_decode(float *, int, uint32_t, const KvcalFormat *) {
}
#else
enum { PLUGIN_GROUP_MAX = 256 };

SHARED_INLINE uint32_t plugin_encode(float *x, int count, const KvcalFormat *plugin) {
    uint8_t codes[PLUGIN_GROUP_MAX] = {0};
    uint32_t header = plugin->encode(codes, x, count);
    for (int i = 0; i < count; i++)
        x[i] = (float)(codes[i] & ((1 << plugin->code_bits) - 1));
    return header & (uint32_t)((UINT64_C(1) << plugin->header_bits) - 1);
}

SHARED_INLINE void plugin_decode(float *x, int count, uint32_t header, const KvcalFormat *plugin) {
    uint8_t codes[PLUGIN_GROUP_MAX] = {0};
    for (int i = 0; i < count; i++)
        codes[i] = (uint8_t)x[i];
    plugin->decode(x, codes, header, count);
}
#endif
