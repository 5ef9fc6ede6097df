// The settings of a mixture of experts.
#pragma once

#include "kernels/math/routing.h"
#include "model/family.h"
#include "model/settings.h"

// A bank is MLPs of one shape and a rule to choose among them. The shared experts are a bank of one wide MLP, whose
// sigmoid gate, if it has one, is its router.
typedef enum { BANK_ROUTED, BANK_SHARED, BANK_COUNT } Bank;

typedef struct {
    RoutingRule rule;
    int width;  // of an expert's activations; 0 if the model lacks this bank
    bool gated; // an expert projects to twice that width
} BankShape;

// Fills the banks, and says for each layer whether it has them.
bool experts_read(BankShape banks[BANK_COUNT], bool *routed, int layers, const Family *family, Settings settings);
