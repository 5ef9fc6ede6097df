#include "commands/weight_sharing.h"

#include "base/log.h"
#include "cluster/cluster.h"
#include "cluster/node.h"
#include "cluster/transfer.h"
#include "pass/slots.h"

// A part is loaded by the rank in whose equal stretch of the bytes its middle lies.
static bool load_own_share(Engine *engine, GError **error) {
    g_autoptr(GBytes) memory = node_share_memory(engine->weight_bytes, error);
    if (!memory)
        return false;
    slots_use_memory(engine, memory);
    size_t before = 0, stretch = divide_up(engine->weight_bytes, node_size());
    for (int part = 0; part < slots_part_count(engine); before += slots_part_bytes(engine, part++))
        if (!slots_settle(engine, part, (int)((before + slots_part_bytes(engine, part) / 2) / stretch) == node_rank(),
                          error))
            return false;
    return true;
}

// The others sleep while rank 0 reads, rather than wait in NCCL, whose kernels spin.
static bool broadcast_parts(Engine *engine, GError **error) {
    int count = slots_part_count(engine);
    bool sound = true;
    for (int part = 0; sound && part < count; part++)
        sound = slots_settle(engine, part, cluster_leads(), error);
    sound = cluster_agree(sound, error);
    for (int part = 0; sound && part < count; part++) {
        g_autofree char *what =
            part + 1 < count ? g_strdup_printf("the weights of layer %d", part) : g_strdup("the output projection");
        sound = transfer_broadcast(slots_block(engine, part), slots_part_bytes(engine, part), what, error);
    }
    return sound;
}

bool weight_sharing_start(Engine *engine, const Binding *binding, GError **error) {
    if (!engine_is_resident(engine))
        return true;
    double started = clock_seconds();
    bool done = transfer_uses_nccl() ? broadcast_parts(engine, error)
                                     : cluster_agree(!binding->shares_weights || load_own_share(engine, error), error);
    if (done && (transfer_uses_nccl() || binding->shares_weights))
        log_detail("weights in %s: %zu bytes in %d parts, %s, in %.2f s", type_name(engine->type), engine->weight_bytes,
                   slots_part_count(engine),
                   transfer_uses_nccl() ? "read by rank 0 and sent through NCCL" : "one copy a node",
                   clock_seconds() - started);
    return done;
}
