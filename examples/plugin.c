// A cache format whose 16 levels crowd around zero, with an f32 scale for each head: 4.5 bits at head size 64.
//     cc -O2 -shared -fPIC -Iinclude examples/plugin.c -o square.so -lm
//     kvcal-mpi evaluate --plugin square.so --arms square4,square4_rot,int4_g64
#include <kvcal_plugin.h>
#include <math.h>

typedef union {
    float scale;
    uint32_t bits;
} Header;

static uint32_t encode(uint8_t *codes, const float *values, int count) {
    Header header = {.scale = 1e-30f};
    for (int i = 0; i < count; i++)
        header.scale = fmaxf(header.scale, fabsf(values[i]));
    for (int i = 0; i < count; i++)
        codes[i] = (values[i] < 0 ? 8 : 0) | (int)fminf(8 * sqrtf(fabsf(values[i]) / header.scale), 7);
    return header.bits;
}

static void decode(float *values, const uint8_t *codes, uint32_t header, int count) {
    for (int i = 0; i < count; i++) {
        float root = ((float)(codes[i] & 7) + 0.5f) / 8;
        values[i] = (codes[i] & 8 ? -root : root) * root * (Header){.bits = header}.scale;
    }
}

static const KvcalFormat square4 = {"square4", .group = 0, .code_bits = 4, .header_bits = 32, encode, decode};

const KvcalPlugin kvcal_plugin = {KVCAL_PLUGIN_VERSION, 1, &square4};
