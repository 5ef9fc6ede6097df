#include "tests/fuzz/mutate.h"

#include <stdint.h>
#include <string.h>

#include "base/json.h"

static size_t below(GRand *draws, size_t end) {
    return end ? g_rand_int(draws) % end : 0;
}

// Beside a power of two, or small.
static int64_t awkward_number(GRand *draws) {
    static const int powers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 15, 16, 22, 24, 31, 32, 40, 62, 63};
    uint64_t number = ((uint64_t)1 << powers[below(draws, G_N_ELEMENTS(powers))]) + below(draws, 3) - 1;
    return (int64_t)(below(draws, 6) ? number : -number);
}

static void splice(GString *text, size_t at, size_t dropped, const void *added, size_t size) {
    g_string_insert_len(g_string_erase(text, (gssize)at, (gssize)MIN(dropped, text->len - at)), (gssize)at, added,
                        (gssize)size);
}

static void mutate_bytes(GRand *draws, GString *text, const char *other, size_t other_size) {
    static const char marks[] = "\0\n ,:/.+-_\"\\[]{}()|*?^$\x80\xFF";
    size_t at = below(draws, text->len + 1), width = (size_t)1 << below(draws, 4), span = 1 + below(draws, 4 * width);
    size_t from = below(draws, other_size);
    int64_t number = awkward_number(draws);
    char digits[24];
    switch (below(draws, 9)) {
    case 0:
        splice(text, at, 1, &(char){(char)(text->str[at] ^ 1 << below(draws, 8))}, 1);
        break;
    case 1:
        splice(text, at, 1, &(char){(char)(text->str[at] + (below(draws, 2) ? 1 : -1))}, 1);
        break;
    case 2:
        splice(text, at, below(draws, 2), marks + below(draws, sizeof marks - 1), 1);
        break;
    case 3:
        splice(text, at, width, &number, width);
        break;
    case 4: // the next number in decimal
        at += strcspn(text->str + at, "0123456789");
        splice(text, at, strspn(text->str + at, "0123456789"), digits,
               g_snprintf(digits, sizeof digits, "%" G_GINT64_FORMAT, number));
        break;
    case 5:
        splice(text, at, below(draws, 8) ? span : text->len, "", 0);
        break;
    case 6: // a small number in a pickle, after its instruction
        splice(text, at + strcspn(text->str + at, "K"), 2, (char[]){'K', (char)below(draws, 20)}, 2);
        break;
    default:
        splice(text, at, below(draws, 2) * span, other_size ? other + from : "", MIN(span, other_size - from));
    }
}

static const char *any_key(GRand *draws, json_t *object) {
    void *member = json_object_iter(object);
    for (size_t skipped = below(draws, json_object_size(object)); skipped; skipped--)
        member = json_object_iter_next(object, member);
    return json_object_iter_key(member);
}

// NULL unless the value is a container that holds something.
static json_t *any_child(GRand *draws, json_t *value) {
    return json_object_size(value) ? json_object_get(value, any_key(draws, value))
                                   : json_array_get(value, below(draws, json_array_size(value)));
}

// By a walk from the root, so that a long list is no likelier than its neighbours.
static json_t *any_part(GRand *draws, json_t *value, bool must_hold_something) {
    for (json_t *child; below(draws, 5) && (child = any_child(draws, value)); value = child)
        if (must_hold_something && !json_object_size(child) && !json_array_size(child))
            break;
    return value;
}

static json_t *changed_value(GRand *draws, json_t *old, json_t *other) {
    static const char *const odd[] = {"null", "true", "false", "\"\"", "[]",     "{}",
                                      "0.5",  "1.0",  "1e-29", "1e29", "1e-320", "1e308"};
    json_t *borrowed = any_part(draws, other, false);
    size_t choice = below(draws, 8);
    if (choice == 0)
        return json_deep_copy(borrowed);
    if (choice == 1 || !(json_is_string(old) || json_is_number(old) || json_is_boolean(old)) ||
        (choice < 4 && json_is_real(old)))
        return json_loads(odd[below(draws, G_N_ELEMENTS(odd))], JSON_DECODE_ANY, NULL);
    if (json_is_boolean(old))
        return json_boolean(json_is_false(old));
    if (json_is_number(old))
        return json_integer(awkward_number(draws));
    g_autoptr(GString) text = g_string_new_len(json_string_value(old), (gssize)json_string_length(old));
    mutate_bytes(draws, text, json_string_value(borrowed), json_string_length(borrowed));
    json_t *string = json_stringn(text->str, text->len);
    return string ? string : json_deep_copy(borrowed);
}

static void mutate_tree(GRand *draws, json_t *root, json_t *other) {
    json_t *holder = any_part(draws, root, true), *lender = any_part(draws, other, true);
    size_t choice = below(draws, 6), index = below(draws, json_array_size(holder));
    g_autofree char *key = json_object_size(holder) ? g_strdup(any_key(draws, holder)) : NULL;
    if (choice == 0 && key) {
        json_object_del(holder, key);
    } else if (choice == 0) {
        json_array_remove(holder, index);
    } else if (choice == 1 && key && json_object_size(lender)) {
        const char *lent = any_key(draws, lender);
        json_object_set_new(holder, lent, json_deep_copy(json_object_get(lender, lent)));
    } else if (choice == 1) {
        json_array_insert_new(holder, index, json_deep_copy(any_child(draws, below(draws, 2) ? holder : lender)));
    } else if (key) {
        json_object_set_new(holder, key, changed_value(draws, json_object_get(holder, key), other));
    } else {
        json_array_set_new(holder, index, changed_value(draws, json_array_get(holder, index), other));
    }
}

static json_t *tree_of(GBytes *bytes) {
    return json_loadb(g_bytes_get_data(bytes, NULL), g_bytes_get_size(bytes), JSON_ALLOW_NUL, NULL);
}

GBytes *mutate(GRand *draws, GBytes *input, GBytes *other) {
    g_autoptr(json_t) tree = below(draws, 5) ? tree_of(input) : NULL, other_tree = tree ? tree_of(other) : NULL;
    size_t changes = 1 + below(draws, 1 + below(draws, 4));
    if (other_tree) {
        while (changes--)
            mutate_tree(draws, tree, other_tree);
        char *text = json_dumps(tree, JSON_COMPACT | (below(draws, 2) ? JSON_ENSURE_ASCII : 0));
        return g_bytes_new_take(text, strlen(text));
    }
    GString *text = g_string_new_len(g_bytes_get_data(input, NULL), (gssize)g_bytes_get_size(input));
    while (changes--)
        mutate_bytes(draws, text, g_bytes_get_data(other, NULL), g_bytes_get_size(other));
    return g_string_free_to_bytes(text);
}
