// A gated DeltaNet as a layer's mixer. It has a state of fixed size in place of a cache.
#include "pass/block_branch.h"

// Each sample's rows among those from `first` on. One state serves all, since a sample ends before the next starts.
static void mix_chunk(Pass *pass, const DeltaRule *rule, Matrix out, Matrix in, int64_t first) {
    for (int64_t sample = 0, row = 0; sample < pass->batch.count; row += batch_length(pass->batch, sample++)) {
        int64_t from = MAX(row, first), count = MIN(row + batch_length(pass->batch, sample), first + in.rows) - from;
        float *state = pass->history ? pass->history[sample].delta_states[pass->layer] : pass->delta_state;
        if (count > 0)
            pass->device->ops.delta(pass->device, &(Delta){.out = matrix_rows(out, from - first, count),
                                                           .in = matrix_rows(in, from - first, count),
                                                           .rule = rule,
                                                           .state = state,
                                                           .start = pass_origin(pass, sample) + from - row,
                                                           .work = pass->delta_work});
    }
}

static void finish(Pass *pass, const LayerWeights *layer, [[maybe_unused]] DeviceArm arm, Matrix residual,
                   int64_t first_row) {
    FOR_CHUNKS(first, 0) {
        BranchChunk chunk = {pass, layer, BRANCH_MIXER, first};
        Matrix in = CHUNK(pass->now.delta_in);
        Matrix out = pass_scratch(pass->result, in.rows, layer->branches[BRANCH_MIXER].out.weights.inputs);
        branch_enter(chunk, in, residual);
        mix_chunk(pass, &layer->delta, out, in, first);
        if (first + in.rows > first_row)
            branch_leave(chunk, residual, out);
    }
}

static void finish_backward(Pass *pass, const LayerWeights *layer, [[maybe_unused]] DeviceArm arm,
                            const Gradients *gradients) {
    FOR_CHUNKS(first, 0)
        branch_leave_backward((BranchChunk){pass, layer, BRANCH_MIXER, first}, CHUNK(gradients->delta_out), gradients);
}

static void project_backward(Pass *pass, const LayerWeights *layer, const Gradients *gradients) {
    Delta call = {.in = pass->now.delta_in, .rule = &layer->delta, .work = gradients->delta_work};
    pass->device->ops.delta_backward(pass->device, gradients->delta_in, gradients->delta_out, &call);
    FOR_CHUNKS(first, 0)
        branch_enter_backward((BranchChunk){pass, layer, BRANCH_MIXER, first}, gradients, CHUNK(gradients->delta_in));
}

const Mixer delta_mixer = {NULL, finish, finish_backward, project_backward};
