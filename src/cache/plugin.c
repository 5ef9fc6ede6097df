#include "cache/plugin.h"

#include <dlfcn.h>
#include <string.h>

#include "base/file.h"
#include "cache/format_name.h"

enum { FORMATS_MAX = 256 };

// Set once, the hash first.
static const KvcalPlugin *loaded;
static char *loaded_hash;

static bool check_name(const KvcalPlugin *plugin, int index, GError **error) {
    const char *name = plugin->formats[index].name;
    if (!name || !g_regex_match_simple("^[a-z][a-z0-9_]*$", name, G_REGEX_RAW | G_REGEX_DOLLAR_ENDONLY, 0))
        return fail_input(error, "the name of format %d must be a lower-case letter, then such letters, digits and _",
                          index);
    g_autoptr(GArray) own = format_list_parse(name, NULL);
    if (own || format_parse(&(Format){0}, name, NULL) || g_regex_match_simple("_(no)?rot[0-9]*$", name, 0, 0))
        return fail_input(error, "the name %s has a meaning in kvcal already", name);
    for (int other = 0; other < index; other++)
        if (g_str_equal(name, plugin->formats[other].name))
            return fail_input(error, "two formats are named %s", name);
    return true;
}

static bool check_format(const KvcalFormat *format, GError **error) {
    if (format->group < 0 || format->group > HEAD_SIZE_MAX)
        return fail_input(error, "%s: group must be 0 to %d, not %d", format->name, HEAD_SIZE_MAX, format->group);
    if (format->code_bits < 1 || format->code_bits > 8)
        return fail_input(error, "%s: code_bits must be 1 to 8, not %d", format->name, format->code_bits);
    if (format->header_bits < 0 || format->header_bits > 32)
        return fail_input(error, "%s: header_bits must be 0 to 32, not %d", format->name, format->header_bits);
    return (format->encode && format->decode) || fail_input(error, "%s needs both encode and decode", format->name);
}

static bool check_plugin(const KvcalPlugin *plugin, GError **error) {
    if (!plugin)
        return fail_input(error, "it does not define kvcal_plugin");
    if (plugin->version != KVCAL_PLUGIN_VERSION)
        return fail_input(error, "it was built for version %d of kvcal_plugin.h, and this is version %d",
                          plugin->version, KVCAL_PLUGIN_VERSION);
    if (plugin->format_count < 1 || plugin->format_count > FORMATS_MAX || !plugin->formats)
        return fail_input(error, "it must list 1 to %d formats", FORMATS_MAX);
    for (int index = 0; index < plugin->format_count; index++)
        if (!check_name(plugin, index, error) || !check_format(&plugin->formats[index], error))
            return false;
    return true;
}

static bool open_library(const char *path, const char *hash, GError **error) {
    // dlopen would look for a bare name among the system's libraries.
    g_autofree char *explicit = g_strconcat(strchr(path, '/') ? "" : "./", path, NULL);
    void *library = dlopen(explicit, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return fail_input(error, "cannot load the plug-in: %s", dlerror());
    const KvcalPlugin *plugin = dlsym(library, "kvcal_plugin");
    if (!check_plugin(plugin, error)) {
        g_prefix_error(error, "the plug-in %s: ", path);
        dlclose(library);
        return false;
    }
    loaded_hash = g_strdup(hash);
    g_atomic_pointer_set(&loaded, plugin);
    return true;
}

bool plugin_load(const char *path, GError **error) {
    static GMutex mutex;
    g_autoptr(GBytes) content = file_read(path, error);
    if (!content)
        return false;
    g_autofree char *hash = g_compute_checksum_for_bytes(G_CHECKSUM_SHA256, content);
    g_mutex_lock(&mutex);
    bool done = !loaded ? open_library(path, hash, error)
                        : g_str_equal(hash, loaded_hash) ||
                              fail_input(error, "cannot load %s: this process has another plug-in already", path);
    g_mutex_unlock(&mutex);
    return done;
}

const KvcalPlugin *plugin_loaded(void) {
    static const KvcalPlugin none;
    const KvcalPlugin *plugin = g_atomic_pointer_get(&loaded);
    return plugin ? plugin : &none;
}

const char *plugin_hash(void) {
    return plugin_loaded()->format_count ? loaded_hash : NULL;
}

bool plugin_check_device(bool is_gpu, GError **error) {
    return !is_gpu || !plugin_hash() || fail_input(error, "a plug-in's formats run only on a CPU; pass --device cpu");
}
