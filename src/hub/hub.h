// Models and data sets from a Hugging Face hub, kept in its standard cache. No MPI: the caller picks who downloads.
#pragma once

#include "base/error.h"
#include "hub/names.h"

typedef enum {
    HUB_CONFIG = 1,    // config.json
    HUB_TOKENIZER = 2, // one of hub_tokenizer_files
    HUB_WEIGHTS = 4,   // one of hub_weight_files, and an index's shards
    HUB_SERVING = 8,   // whichever of the small files that a serving engine reads are there, unless offline
    HUB_CHAT = 16,     // the tokenizer's settings and chat template, unless they are known to be absent
    HUB_SETTINGS = 32, // the tokenizer's settings if they are there, unless offline
    HUB_ENDS = 64,     // the same for the generation's, which name the tokens that end a text
} HubParts;

#define HUB_NOT_GGUF "kvcal reads no GGUF: name the model that it was converted from, in transformers' format"

// The repository that a short name stands for, with any @REVISION. A folder, and any other name, stays as it is.
char *hub_full_name(const char *name);

typedef struct {
    char *folder; // holds the parts that were asked for; or the path of a lone checkpoint
    char *commit; // NULL for a user's own folder
} HubModel;

// `name` is an existing folder or lone checkpoint, which is taken as it is, or OWNER/NAME[:FILE.pt][@REVISION], which
// is downloaded if need be. A lone checkpoint is its own configuration, and has no tokenizer.
bool hub_fetch_model(HubModel *model, const char *name, HubParts parts, GError **error);
void hub_model_clear(HubModel *model);
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(HubModel, hub_model_clear)

// The raw text of WikiText-2's "train", "valid" or "test" split.
GBytes *hub_fetch_wikitext(const char *split, GError **error);
