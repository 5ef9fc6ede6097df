#include "hub/hub.h"

#include <string.h>

static const char *const short_names[][2] = {
    {"arctic", "Snowflake/snowflake-arctic-instruct"},
    {"dbrx", "databricks/dbrx-instruct"},
    {"deepseek-v2", "deepseek-ai/DeepSeek-V2"},
    {"deepseek-v2.5", "deepseek-ai/DeepSeek-V2.5"},
    {"dolly-v2-7b", "databricks/dolly-v2-7b"},
    {"llama-3-8b", "meta-llama/Meta-Llama-3-8B-Instruct"},
    {"luna-100m", "ASTERIZER/LUNA-100M:latest.pt"},
    {"mistral-7b", "mistralai/Mistral-7B-Instruct-v0.3"},
    {"mixtral-8x7b", "mistralai/Mixtral-8x7B-Instruct-v0.1"},
    {"mixtral-8x22b", "mistralai/Mixtral-8x22B-Instruct-v0.1"},
    {"olmoe-7b", "allenai/OLMoE-1B-7B-0924"},
    {"qwen-moe-a2.7b", "Qwen/Qwen1.5-MoE-A2.7B"},
    {"qwen-moe-a2.7b-chat", "Qwen/Qwen1.5-MoE-A2.7B-Chat"},
    {"switch-base-8", "google/switch-base-8"},
    {"switch-base-16", "google/switch-base-16"},
    {"switch-base-32", "google/switch-base-32"},
    {"switch-base-64", "google/switch-base-64"},
    {"switch-base-128", "google/switch-base-128"},
};

char *hub_full_name(const char *name) {
    g_autofree char *stem = g_strndup(name, strcspn(name, "@"));
    for (size_t i = 0; i < G_N_ELEMENTS(short_names); i++)
        if (g_str_equal(stem, short_names[i][0]) && !g_file_test(name, G_FILE_TEST_IS_DIR))
            return g_strconcat(short_names[i][1], name + strlen(stem), NULL);
    return g_strdup(name);
}
