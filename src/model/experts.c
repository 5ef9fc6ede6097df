#include "model/experts.h"

enum { WIDTH_MAX = 1 << 22 };

static int read_optional(Settings settings, const char *key, int otherwise, int lowest, int highest) {
    return key ? settings_count(settings, key, otherwise, lowest, highest) : otherwise;
}

static int read_width(Settings settings, const char *key) {
    int width = settings_count(settings, key, REQUIRED, 8, WIDTH_MAX);
    if (width % 8)
        error_set(settings.error, EXIT_BAD_INPUT, "%s must be a multiple of 8, not %d", key, width);
    return width;
}

static void read_groups(RoutingRule *rule, Settings settings) {
    if (!g_str_equal(json_member_text(settings.object, "topk_method", ""), "group_limited_greedy"))
        return;
    rule->groups = settings_count(settings, "n_group", REQUIRED, 1, MIN(rule->experts, EXPERT_GROUPS_MAX));
    rule->chosen_groups = settings_count(settings, "topk_group", REQUIRED, 1, rule->groups);
    if (!*settings.error &&
        (rule->experts % rule->groups || rule->experts / rule->groups * rule->chosen_groups < rule->chosen))
        error_set(settings.error, EXIT_BAD_INPUT, "%d of %d equal groups of %d experts cannot give a token %d",
                  rule->chosen_groups, rule->groups, rule->experts, rule->chosen);
}

static RoutingRule read_rule(const ExpertKeys *keys, Settings settings) {
    RoutingRule rule = {.experts = settings_count(settings, "num_experts", REQUIRED, 1, EXPERTS_MAX)};
    rule.chosen = settings_count(settings, "num_experts_per_tok", REQUIRED, 1, rule.experts);
    rule.renormalized = keys->renormalized_unless_null
                            ? settings_has(settings, keys->renormalized_unless_null)
                            : settings_switch(settings, keys->renormalized.key, keys->renormalized.otherwise);
    rule.renormalized &= rule.chosen > 1 || !keys->lone_score_stays;
    rule.scale = keys->scale && !rule.renormalized ? (float)settings_number(settings, keys->scale, 1) : 1;
    if (keys->grouped)
        read_groups(&rule, settings);
    return rule;
}

static bool read_routed_layers(bool *routed, int layers, const ExpertKeys *keys, Settings settings) {
    int interval = read_optional(settings, keys->interval, 1, 1, INT32_MAX);
    int first = read_optional(settings, keys->first_layer, 0, 0, INT32_MAX);
    json_t *dense = keys->dense_layers ? json_object_get(settings.object, keys->dense_layers) : NULL;
    bool any = false;
    for (int layer = 0; layer < layers; layer++) {
        g_autoptr(json_t) number = json_integer(layer);
        any |= routed[layer] = layer >= first && (layer + 1) % interval == 0 && !json_list_has(dense, number);
    }
    return any;
}

bool experts_read(BankShape banks[BANK_COUNT], bool *routed, int layers, const Family *family, Settings settings) {
    const ExpertKeys *keys = &family->experts;
    if (!family_has_experts(family) || !read_routed_layers(routed, layers, keys, settings))
        return !*settings.error;
    banks[BANK_ROUTED] = (BankShape){read_rule(keys, settings), 0, true};
    banks[BANK_SHARED] = (BankShape){{.experts = 1, .chosen = 1, .sigmoid = true, .scale = 1}, 0, true};
    int width = *settings.error ? 0 : read_width(settings, keys->width);
    banks[BANK_ROUTED].width = width;
    if (!*settings.error)
        banks[BANK_SHARED].width = keys->shared_width
                                       ? read_width(settings, keys->shared_width)
                                       : width * read_optional(settings, keys->shared_count, 0, 0, WIDTH_MAX / width);
    return !*settings.error;
}
