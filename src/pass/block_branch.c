#include "pass/block_branch.h"

static Matrix rows_of(BranchChunk chunk, Matrix matrix) {
    return pass_chunk(chunk.pass, matrix, chunk.first);
}

static void multiply_back(Device *device, Matrix in_gradient, Matrix out_gradient, Matrix narrow,
                          const Linear *linear) {
    device->ops.matmul(device, in_gradient, device_narrow(device, narrow, out_gradient), &linear->transposed, NULL,
                       false);
}

void branch_enter(BranchChunk chunk, Matrix projected, Matrix residual) {
    Device *device = chunk.pass->device;
    const BranchWeights *weights = &chunk.layer->branches[chunk.branch];
    Matrix x = rows_of(chunk, residual), normed = matrix_rows(chunk.pass->normed, 0, x.rows);
    Matrix input = chunk.pass->now.inputs[chunk.branch];
    if (input.data)
        device->ops.convert(device, rows_of(chunk, input), x);
    device->ops.norm(device, normed, x, &weights->norm);
    linear_apply(device, projected, normed, &weights->in, false);
}

void branch_enter_backward(BranchChunk chunk, const Gradients *gradients, Matrix projected_gradient) {
    Device *device = chunk.pass->device;
    const BranchWeights *weights = &chunk.layer->branches[chunk.branch];
    Matrix normed = matrix_rows(gradients->normed, 0, projected_gradient.rows);
    multiply_back(device, normed, projected_gradient,
                  pass_scratch(gradients->narrow, normed.rows, projected_gradient.cols), &weights->in);
    device->ops.norm_backward(device, rows_of(chunk, gradients->residual), normed,
                              rows_of(chunk, chunk.pass->now.inputs[chunk.branch]), &weights->norm, true);
}

void branch_leave(BranchChunk chunk, Matrix residual, Matrix result) {
    Pass *pass = chunk.pass;
    const BranchWeights *weights = &chunk.layer->branches[chunk.branch];
    if (!weights->post_norm.weight) {
        linear_apply(pass->device, rows_of(chunk, residual), result, &weights->out, true);
        return;
    }
    Matrix output = rows_of(chunk, pass->now.outputs[chunk.branch]), normed = rows_of(chunk, pass->post_normed);
    linear_apply(pass->device, output, result, &weights->out, false);
    pass->device->ops.norm(pass->device, normed, output, &weights->post_norm);
    pass->device->ops.add_rows(
        pass->device, &(RowSum){.out = rows_of(chunk, residual), .in = normed, .terms = 1, .accumulate = true});
}

void branch_leave_backward(BranchChunk chunk, Matrix result_gradient, const Gradients *gradients) {
    Pass *pass = chunk.pass;
    const BranchWeights *weights = &chunk.layer->branches[chunk.branch];
    Matrix given = rows_of(chunk, gradients->residual);
    Matrix output = weights->post_norm.weight ? rows_of(chunk, gradients->normed) : given;
    if (weights->post_norm.weight)
        pass->device->ops.norm_backward(pass->device, output, given, rows_of(chunk, pass->now.outputs[chunk.branch]),
                                        &weights->post_norm, false);
    multiply_back(pass->device, result_gradient, output, rows_of(chunk, gradients->narrow_residual), &weights->out);
}
