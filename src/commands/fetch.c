#include <stdio.h>

#include "commands/commands.h"
#include "commands/inputs.h"

static bool fetch_text(const char *list, GError **error) {
    g_autoptr(GPtrArray) texts = sources_read(list, error);
    return texts != NULL;
}

bool command_fetch(Options *options, GError **error) {
    g_auto(Inputs) inputs = inputs_new();
    g_autoptr(Tokenizer) tokenizer = NULL;
    if (!fetch_text(options->text, error) || !fetch_text(options->fit_text, error) ||
        !inputs_fetch_config(&inputs, options, error) || !inputs_open_needed_tokenizer(&tokenizer, options, error) ||
        !inputs_fetch(&inputs.model, &options->model, HUB_WEIGHTS, error))
        return false;
    printf("%s\n", inputs.model.folder);
    return true;
}
