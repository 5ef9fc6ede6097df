// Fills a packed cache with made-up keys and values, and attends to it.
//     cc examples/attend.c $(pkg-config --cflags --libs kvcal) -o attend
//     ./attend "$(cat MODEL/config.json)" plan:DIR
#include <kvcal.h>
#include <stdio.h>
#include <stdlib.h>

enum { TOKENS = 100 };

static void check(KvcalStatus status) {
    if (status == KVCAL_OK)
        return;
    fprintf(stderr, "%s\n", kvcal_error());
    exit(1);
}

static float *made_up(int count) {
    float *floats = malloc(count * sizeof *floats);
    for (int i = 0; i < count; i++)
        floats[i] = (float)(i * 37 % 101) / 50 - 1;
    return floats;
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fputs("usage: attend CONFIG_JSON ARM\n", stderr);
        return 2;
    }
    KvcalArm *arm;
    KvcalCache *cache;
    check(kvcal_arm_open(&arm, argv[1], argv[2]));
    check(kvcal_cache_open(&cache, arm, TOKENS));
    for (int layer = 0; layer < kvcal_arm_layer_count(arm); layer++) {
        KvcalLayer shape;
        check(kvcal_arm_layer(arm, layer, &shape));
        if (!shape.key_width)
            continue;
        float *keys = made_up(TOKENS * shape.key_width), *values = made_up(TOKENS * shape.value_width);
        float *query = made_up(shape.query_width), *out = made_up(shape.out_width);
        check(kvcal_append(cache, layer, keys, values, TOKENS));
        check(kvcal_attend(cache, layer, out, query));
        printf("layer %d: %f\n", layer, out[0]);
        free(keys);
        free(values);
        free(query);
        free(out);
    }
    printf("%lld bytes\n", (long long)kvcal_cache_bytes(cache));
    kvcal_cache_close(cache);
    kvcal_arm_close(arm);
}
