#include <stdio.h>

#include "commands/commands.h"
#include "commands/inputs.h"

// printf would take a quarter of the command's time.
static void print_id(int32_t id) {
    char line[16], *end = line + sizeof line, *start = end;
    *--start = '\n';
    do
        *--start = (char)('0' + id % 10);
    while (id /= 10);
    fwrite_unlocked(start, 1, end - start, stdout);
}

bool command_tokenize(Options *options, GError **error) {
    if (!options->text)
        return fail_input(error, "tokenize needs --text; this job has ids already");
    g_autoptr(GPtrArray) texts = sources_read(options->text, error);
    g_autoptr(Tokenizer) tokenizer = texts ? inputs_open_tokenizer(options, error) : NULL;
    if (!tokenizer || !source_encode(texts->pdata[0], tokenizer, error))
        return false;
    const GArray *ids = ((Source *)texts->pdata[0])->ids;
    for (guint i = 0; i < ids->len; i++)
        print_id(g_array_index(ids, int32_t, i));
    return true;
}
