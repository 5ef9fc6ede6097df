// When a part of a model cannot be read, what else its folder holds often tells why.
#pragma once

#include "hub/hub.h"

// Adds the cause and the cure to the error of reading `part`, if the folder shows them. Gives false.
bool diagnose_model(const char *folder, HubParts part, GError **error);
