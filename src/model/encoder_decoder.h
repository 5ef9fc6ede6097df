// T5 and Switch Transformers. The model's layers are the encoder's, then the decoder's.
#pragma once

#include "model/binder.h"

// Reads all but the sizes and the activation, whose key it may fill.
bool encoder_decoder_read(ModelConfig *config, Settings settings);

void encoder_decoder_bind(Model *model, GError **error);

// Fills a host table [head, 2 * length - 1] by key - query + length - 1.
void encoder_decoder_fill_bias(Matrix table, const Model *model, Half half);
