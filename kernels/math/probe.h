// The random direction in which a backward pass starts.
//
// With p the model's output and e random signs, the gradient d = sqrt(p) e - p sum(sqrt(p) e) on the logits has
// E[d d^T] = diag(p) - p p^T, the curvature of KL. So has the gradient of a drawn token's log-probability, but that
// one is mostly tiny and rarely huge, and it jumps when rounding changes the draw.
#pragma once

// The sign bit of a float, from a row's key and a token. A macro, so that it also takes vectors of uint32_t.
#define PROBE_MIX(x, shift, factor) (((x) ^ (x) >> (shift)) * (factor))
#define PROBE_SIGN_BIT(key, token)                                                                                     \
    (PROBE_MIX(PROBE_MIX((token) * 0x9E3779B1u ^ (key), 16, 0x85EBCA6Bu), 13, 0xC2B2AE35u) & 0x80000000u)
