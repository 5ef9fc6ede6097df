#include "pass/mixture.h"

static int64_t hidden_cols(BankShape shape) {
    return shape.gated ? 2 * shape.width : shape.width;
}

// As the router's product has them.
static Matrix padded(Matrix logits) {
    return matrix_cols(logits, 0, logits.stride);
}

Routing routing_new(Arena *arena, BankShape shape, bool has_router, int64_t rows) {
    Routing made = {0};
    if (!has_router)
        return made;
    made.logits = arena_matrix(arena, TYPE_F32, rows, round_up(shape.rule.experts, 8));
    made.logits.cols = shape.rule.experts;
    made.choices = arena_allocate(arena, rows * shape.rule.chosen * sizeof *made.choices);
    made.weights = arena_allocate(arena, rows * shape.rule.chosen * sizeof *made.weights);
    return made;
}

Matrix routing_new_hidden(Arena *arena, BankShape shape, NumberType type, int64_t rows) {
    return arena_matrix(arena, hidden_type(type), rows * shape.rule.chosen, hidden_cols(shape));
}

Routing routing_rows(Routing all, BankShape shape, int64_t first, int64_t count) {
    int64_t chosen = shape.rule.chosen;
    if (all.choices) {
        all.logits = matrix_rows(all.logits, first, count);
        all.choices += first * chosen;
        all.weights += first * chosen;
    }
    if (all.hidden.data)
        all.hidden = matrix_rows(all.hidden, first * chosen, count * chosen);
    return all;
}

Mixture mixture_new(Arena *arena, BankShape shape, Activation activation, NumberType type, int64_t width, int64_t rows,
                    int64_t batch_slots, bool for_backward) {
    int64_t slots = rows * shape.rule.chosen, batch = MIN(batch_slots, slots);
    size_t slot_bytes = slots * sizeof(int32_t), start_bytes = (shape.rule.experts + 1) * sizeof(int32_t);
    Mixture made = {.device = arena->device,
                    .shape = shape,
                    .activation = activation,
                    .places = arena_allocate(arena, slot_bytes),
                    .sources = arena_allocate(arena, slot_bytes),
                    .host_places = arena_on_host(arena, slot_bytes),
                    .host_sources = arena_on_host(arena, slot_bytes),
                    .starts = arena_on_host(arena, start_bytes),
                    .batch_starts = arena_on_host(arena, start_bytes),
                    .gathered = arena_matrix(arena, type, batch, width),
                    .activated = arena_matrix(arena, type, batch, shape.width),
                    .out = arena_matrix(arena, TYPE_F32, batch, width)};
    if (!for_backward) {
        made.hidden = arena_matrix(arena, hidden_type(type), batch, hidden_cols(shape));
        return made;
    }
    made.activated_again = arena_matrix(arena, hidden_type(type), batch, shape.width);
    made.activated_gradient = arena_matrix(arena, hidden_type(type), batch, shape.width);
    made.hidden_gradient = arena_matrix(arena, type, batch, hidden_cols(shape));
    made.weight_gradients = arena_allocate(arena, slots * sizeof(float));
    made.logit_gradients = arena_matrix(arena, TYPE_F32, rows, round_up(shape.rule.experts, 8));
    return made;
}

static Route route_of(const Mixture *mixture, Routing routing) {
    return (Route){routing.logits, routing.choices, routing.weights, mixture->shape.rule};
}

void mixture_route(const Mixture *mixture, Routing routing, Matrix normed, const BankWeights *weights) {
    if (!routing.choices)
        return;
    Route call = route_of(mixture, routing);
    linear_apply(mixture->device, padded(routing.logits), normed, &weights->router, false);
    mixture->device->ops.route(mixture->device, &call);
}

// A counting sort on the host, which keeps each expert's rows in order. Gives the number of slots.
static int32_t sort_slots(const Mixture *mixture, Routing routing, int64_t rows) {
    Device *device = mixture->device;
    int experts = mixture->shape.rule.experts, chosen = mixture->shape.rule.chosen;
    int32_t *places = mixture->host_places, *starts = mixture->starts, *next = mixture->batch_starts;
    int64_t pairs = rows * chosen;
    // A device that has failed downloads nothing, and must leave valid choices.
    memset(places, 0, pairs * sizeof *places);
    if (experts > 1)
        device->ops.download(device, places, routing.choices, pairs * sizeof *places);
    memset(starts, 0, (experts + 1) * sizeof *starts);
    for (int64_t pair = 0; pair < pairs; pair++) {
        places[pair] = CLAMP(places[pair], 0, experts - 1);
        starts[places[pair] + 1]++;
    }
    for (int expert = 0; expert < experts; expert++) {
        int32_t load = mixture->capacity ? MIN(starts[expert + 1], mixture->capacity) : starts[expert + 1];
        next[expert] = starts[expert];
        starts[expert + 1] = starts[expert] + load;
    }
    for (int32_t row = 0; row < rows; row++)
        for (int32_t *place = places + row * chosen; place < places + (row + 1) * chosen; place++) {
            int32_t expert = *place;
            *place = next[expert] < starts[expert + 1] ? next[expert]++ : -1;
            if (*place >= 0)
                mixture->host_sources[*place] = row;
        }
    device->ops.upload(device, mixture->places, places, pairs * sizeof *places);
    device->ops.upload(device, mixture->sources, mixture->host_sources, starts[experts] * sizeof *places);
    return starts[experts];
}

// Fills `batch_starts` for the batch from slot `first` on, and gives its size. It ends with an expert if it can, so
// that those weights are read once.
static int32_t cut_batch(const Mixture *mixture, int32_t first) {
    int experts = mixture->shape.rule.experts;
    int32_t most = (int32_t)mixture->gathered.rows, count = most;
    for (int expert = 1; expert <= experts; expert++) {
        int32_t end = mixture->starts[expert] - first;
        if (end <= most && (end > most / 4 || expert == experts))
            count = end;
    }
    for (int expert = 0; expert <= experts; expert++)
        mixture->batch_starts[expert] = CLAMP(mixture->starts[expert] - first, 0, count);
    return count;
}

static void multiply(const Mixture *mixture, Matrix out, Matrix in, const Weights *weights) {
    mixture->device->ops.matmul_groups(mixture->device, out, in, weights, mixture->batch_starts);
}

static Matrix gather(const Mixture *mixture, Matrix rows, int32_t first, int32_t count) {
    Matrix gathered = matrix_rows(mixture->gathered, 0, count);
    mixture->device->ops.gather(mixture->device, gathered, rows, mixture->sources + first);
    return gathered;
}

// Projects a batch back to the rows' width, and adds it to them by their weights.
static void scatter(const Mixture *mixture, Matrix sum, Matrix in, const Weights *weights, Routing routing,
                    int32_t first, bool accumulate) {
    Matrix out = matrix_rows(mixture->out, 0, in.rows);
    multiply(mixture, out, in, weights);
    mixture->device->ops.add_rows(mixture->device, &(RowSum){sum, out, mixture->shape.rule.chosen, mixture->places,
                                                             first, routing.weights, accumulate});
}

void mixture_add(const Mixture *mixture, Matrix sum, Matrix normed, Routing routing, const BankWeights *weights) {
    for (int32_t slots = sort_slots(mixture, routing, sum.rows), first = 0, count; first < slots; first += count) {
        count = cut_batch(mixture, first);
        Matrix hidden =
            routing.hidden.data ? matrix_rows(routing.hidden, first, count) : matrix_rows(mixture->hidden, 0, count);
        Matrix activated = matrix_rows(mixture->activated, 0, count);
        multiply(mixture, hidden, gather(mixture, normed, first, count), &weights->in.weights);
        mixture->device->ops.activate(mixture->device, activated, hidden, mixture->activation);
        scatter(mixture, sum, activated, &weights->out.weights, routing, first, true);
    }
}

// A slot's gradient gets its weight last. So the weight's own gradient is a dot product at the activations, and the
// experts' results need not be kept.
void mixture_backward(const Mixture *mixture, Matrix normed_gradient, Matrix sum_gradient, Routing routing,
                      const BankWeights *weights, bool accumulate) {
    Device *device = mixture->device;
    int64_t rows = sum_gradient.rows;
    for (int32_t slots = sort_slots(mixture, routing, rows), first = 0, count; first < slots; first += count) {
        count = cut_batch(mixture, first);
        Matrix hidden = matrix_rows(routing.hidden, first, count);
        Matrix given = matrix_rows(mixture->activated_gradient, 0, count);
        Matrix hidden_gradient = matrix_rows(mixture->hidden_gradient, 0, count);
        multiply(mixture, given, gather(mixture, sum_gradient, first, count), &weights->out.transposed);
        if (routing.choices) {
            Matrix activated = matrix_rows(mixture->activated_again, 0, count);
            device->ops.activate(device, activated, hidden, mixture->activation);
            device->ops.head_dots(device, mixture->weight_gradients + first, given, activated, mixture->shape.width);
        }
        device->ops.activate_backward(device, hidden_gradient, given, hidden, mixture->activation);
        scatter(mixture, normed_gradient, hidden_gradient, &weights->in.transposed, routing, first,
                accumulate || first > 0);
    }
    if (!routing.choices)
        return;
    Route call = route_of(mixture, routing);
    Matrix logit_gradients = matrix_rows(mixture->logit_gradients, 0, rows);
    device->ops.route_backward(device, logit_gradients, mixture->weight_gradients, mixture->places, &call);
    device->ops.matmul(device, normed_gradient, logit_gradients, &weights->router.transposed, NULL, true);
}
