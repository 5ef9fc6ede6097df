// What a run takes of host memory beside the weights and activations of its memory plan.
#pragma once

#include "commands/run.h"

typedef struct {
    size_t loading; // a tensor on its way from the checkpoint, and the page tables of its mapping
    size_t samples; // with the tables that are fitted on them
    size_t inputs;  // of the layers, in a backward pass without --scratch
    size_t all;     // with the program itself
} HostPlan;

// `fit_rows` are those of the longest pass over fit text.
HostPlan host_plan(const Run *run, const Engine *engine, int64_t fit_rows);
