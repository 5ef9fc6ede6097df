// A plug-in's codes, cut to the widths that it declares. Only a CPU can call it.
#pragma once

#include "include/kvcal_plugin.h"

static inline uint32_t plugin_encode(uint8_t *codes, const float *x, int count, const KvcalFormat *plugin) {
    uint32_t header = plugin->encode(codes, x, count);
    for (int i = 0; i < count; i++)
        codes[i] &= (1 << plugin->code_bits) - 1;
    return header & (uint32_t)((UINT64_C(1) << plugin->header_bits) - 1);
}
