// A layer's experts in a checkpoint, which holds either modules for each expert or tensors for all together.
#pragma once

#include "model/binder.h"

void expert_tensors_bind(BankTensors banks[BANK_COUNT], Binder binder);
void expert_tensors_clear(BankTensors banks[BANK_COUNT]);
