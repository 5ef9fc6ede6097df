// The simulated cache: stores a layer's exact keys and values as an arm does, and gives what attention reads back.
#pragma once

#include "cache/arm.h"
#include "pass/pass.h"

// An arm on the device. Its pass frees it.
typedef struct {
    const Arm *arm;
    const Format *formats, *spared_formats; // [cell]
    const float *scales;                    // as the arm has them
    DeviceTable *tables;                    // [cell], on the host
    const Format *query_formats;            // [head], or NULL if queries stay as they are
} DeviceArm;

DeviceArm storage_add_arm(Pass *pass, const Arm *arm);

// Gives the call its queries as the arm's engine rounds them.
void storage_round_queries(Attention *call, Pass *pass, DeviceArm arm);

// Fills the call's four cached matrices, for the sample whose rows start at `first`.
void storage_read(Attention *call, Pass *pass, DeviceArm arm, int layer, int64_t first, int64_t length);
