// A checksum that any number of threads can share: a wrapping sum of one term for each 64-bit word. A term depends on
// its place too, and no two words have the same term there, so a change to one word always shows.
#pragma once

#include "base/random.h"

// Of every `step`th word from `first` on.
SHARED_INLINE uint64_t checksum_words(const uint64_t *words, int64_t count, int64_t first, int64_t step) {
    uint64_t sum = 0;
    for (int64_t place = first; place < count; place += step)
        sum += random_key(words[place], place);
    return sum;
}
