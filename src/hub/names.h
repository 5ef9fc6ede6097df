// The names of a model's files, and the checks on names. Unlike the rest of this folder, they need no libcurl.
#pragma once

// The files that can hold a part, the preferred one first. NULL ends each list.
extern const char *const hub_tokenizer_files[], *const hub_weight_files[];
#define HUB_INDEX_SUFFIX ".index.json"
#define HUB_TOKENIZER_SETTINGS "tokenizer_config.json"
#define HUB_GENERATION_SETTINGS "generation_config.json"
#define HUB_CHAT_TEMPLATE "chat_template.jinja"

// How a file starts that Git LFS has not yet replaced.
#define HUB_LFS_POINTER "version https://git-lfs"

// The first of `files` that the folder has; if it has none, the first.
const char *hub_pick_file(const char *folder, const char *const *files);

// Whether a path, or a name without its revision, is that of a model in one file of torch.save.
bool hub_is_lone_checkpoint(const char *name);

// Whatever a user or a server names passes one of these before it becomes part of a path.
bool hub_is_sha1(const char *text);
bool hub_is_sha256(const char *text);
bool hub_is_inner_path(const char *text);
bool hub_is_repo_id(const char *text);
