#include "kernels/check/trial.h"

bool checksum_case(Trial *trial, int number) {
    static const int64_t cases[] = {700, 1, 64 * 256 + 1, 100003};
    PICK_CASE(cases, number);
    if (trial->type != TYPE_F32)
        return false;
    trial_label(trial, "%" G_GINT64_FORMAT " words", c);
    uint64_t sum = trial->device->ops.checksum(trial->device, trial_input(trial, TYPE_F32, 1, 2 * c, 1).data, c);
    float bits[64];
    for (int bit = 0; bit < 64; bit++)
        bits[bit] = (float)(sum >> bit & 1);
    trial_expect(trial, matrix_dense(trial_upload(trial, bits, sizeof bits), TYPE_F32, 1, 64), 0);
    return true;
}
