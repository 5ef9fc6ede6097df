#pragma once

// cmocka.h needs these first.
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <glib.h>

#include "base/random.h"

#define TEST(name) static void name([[maybe_unused]] void **state)

#define assert_near(value, expected, share)                                                                            \
    assert_true(fabs((double)(value) - (expected)) <= (share) * fabs((double)(expected)))

static inline double next_uniform(void) {
    static uint64_t draws;
    return random_uniform(random_key(1, draws++));
}

static inline float next_normal(void) {
    double radius = sqrt(-2 * log(next_uniform()));
    return (float)(radius * cos(2 * M_PI * next_uniform()));
}
