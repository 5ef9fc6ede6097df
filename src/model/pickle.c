// The instructions have the names that Python's pickletools gives them.
#include "model/pickle.h"

#include <string.h>

enum { MAX_BYTES = 100000000, MAX_INSTRUCTIONS = 1 << 22, MAX_GLOBAL_BYTES = 200, MAX_PROTOCOL = 5 };

// clang-format off
typedef enum {
    MARK = '(', EMPTY_TUPLE = ')', STOP = '.', BINBYTES = 'B', SHORT_BINBYTES = 'C', BINFLOAT = 'G', BININT = 'J',
    BININT1 = 'K', BININT2 = 'M', NONE = 'N', BINPERSID = 'Q', REDUCE = 'R', BINUNICODE = 'X', EMPTY_LIST = ']',
    APPEND = 'a', BUILD = 'b', GLOBAL = 'c', APPENDS = 'e', BINGET = 'h', LONG_BINGET = 'j', BINPUT = 'q',
    LONG_BINPUT = 'r', SETITEM = 's', TUPLE = 't', SETITEMS = 'u', EMPTY_DICT = '}', PROTO = 0x80, TUPLE1 = 0x85,
    TUPLE2 = 0x86, TUPLE3 = 0x87, NEWTRUE = 0x88, NEWFALSE = 0x89, LONG1 = 0x8A, SHORT_BINUNICODE = 0x8C,
    STACK_GLOBAL = 0x93, MEMOIZE = 0x94, FRAME = 0x95,
} Instruction;

// The size of the little-endian number that follows an instruction.
static const uint8_t operand_bytes[256] = {
    [BINBYTES] = 4, [SHORT_BINBYTES] = 1, [BINFLOAT] = 8, [BININT] = 4, [BININT1] = 1, [BININT2] = 2, [BINUNICODE] = 4,
    [BINGET] = 1, [LONG_BINGET] = 4, [BINPUT] = 1, [LONG_BINPUT] = 4, [PROTO] = 1, [LONG1] = 1, [SHORT_BINUNICODE] = 1,
    [FRAME] = 8,
};
// clang-format on

#define ORDERED_DICT "collections.OrderedDict"

typedef struct {
    Pickle *pickle;
    const char *at, *end;
    GPtrArray *stack; // NULL is a mark
    GHashTable *memo;
    bool (*is_known)(const char *global);
    GError **refusal; // stays unset if the pickle is just damaged
} Machine;

static const char *take(Machine *machine, uint64_t size) {
    if (size > (size_t)(machine->end - machine->at))
        return NULL;
    machine->at += size;
    return machine->at - size;
}

static bool push(Machine *machine, PickleValue value) {
    PickleValue *copy = g_memdup2(&value, sizeof value);
    g_ptr_array_add(machine->pickle->values, copy);
    g_ptr_array_add(machine->stack, copy);
    return true;
}

// NULL at a mark or under the bottom.
static PickleValue *peek(const Machine *machine, guint depth) {
    return depth < machine->stack->len ? machine->stack->pdata[machine->stack->len - 1 - depth] : NULL;
}

static PickleValue *pop(Machine *machine, PickleKind kind) {
    PickleValue *top = peek(machine, 0);
    return top && top->kind == kind ? g_ptr_array_steal_index(machine->stack, machine->stack->len - 1) : NULL;
}

enum { TO_MARK = -1 };

// Moves `count` values from the stack to the end of `items`.
static bool move_values(Machine *machine, GPtrArray *items, int count) {
    guint found = 0;
    while ((int)found != count && peek(machine, found))
        found++;
    guint taken = count == TO_MARK ? found + 1 : (guint)count;
    if (taken > machine->stack->len || (count != TO_MARK && found != taken))
        return false;
    while (found)
        g_ptr_array_add(items, peek(machine, --found));
    g_ptr_array_set_size(machine->stack, machine->stack->len - taken);
    return true;
}

static bool push_container(Machine *machine, PickleKind kind, int count) {
    g_autoptr(GPtrArray) items = g_ptr_array_new();
    return move_values(machine, items, count) && push(machine, (PickleValue){kind, .items = g_steal_pointer(&items)});
}

static bool extend(Machine *machine, PickleKind kind, int count) {
    g_autoptr(GPtrArray) items = g_ptr_array_new();
    PickleValue *target = move_values(machine, items, count) ? peek(machine, 0) : NULL;
    if (!target || target->kind != kind || (kind == PICKLE_DICT && items->len % 2))
        return false;
    g_ptr_array_extend(target->items, items, NULL, NULL);
    return true;
}

static bool push_text(Machine *machine, uint64_t size) {
    const char *text = take(machine, size);
    g_autofree char *valid = text ? g_utf8_make_valid(text, size) : NULL;
    return valid &&
           push(machine, (PickleValue){PICKLE_TEXT, .text = g_string_chunk_insert(machine->pickle->texts, valid)});
}

static bool push_line(Machine *machine) {
    const char *end = memchr(machine->at, '\n', machine->end - machine->at);
    return end && push_text(machine, end - machine->at) && take(machine, 1);
}

static bool push_long(Machine *machine, uint64_t size) {
    const uint8_t *bytes = (const uint8_t *)take(machine, size);
    if (!bytes)
        return false;
    uint64_t bits = size && bytes[size - 1] >> 7 ? UINT64_MAX : 0;
    double real = (int64_t)bits;
    for (uint64_t i = size; i--;) {
        bits = bits << 8 | bytes[i];
        real = real * 256 + bytes[i];
    }
    return push(machine, (PickleValue){size <= 8 ? PICKLE_INTEGER : PICKLE_REAL, (int64_t)bits, .real = real});
}

static bool push_real(Machine *machine, uint64_t big_endian) {
    PickleValue value = {.kind = PICKLE_REAL};
    memcpy(&value.real, &(uint64_t){GUINT64_SWAP_LE_BE(big_endian)}, sizeof value.real);
    return push(machine, value);
}

static bool push_global(Machine *machine) {
    const PickleValue *name = pop(machine, PICKLE_TEXT), *module = pop(machine, PICKLE_TEXT);
    if (!name || !module)
        return false;
    g_autofree char *full = g_strdup_printf("%.*s.%.*s", MAX_GLOBAL_BYTES, module->text, MAX_GLOBAL_BYTES, name->text);
    if (g_str_equal(full, ORDERED_DICT) || machine->is_known(full))
        return push(machine, (PickleValue){PICKLE_GLOBAL, .text = g_string_chunk_insert(machine->pickle->texts, full)});
    g_autofree char *printable = g_strescape(full, NULL);
    return fail_input(machine->refusal,
                      "its pickle needs %s, and kvcal builds only tensors and plain containers; save the state_dict "
                      "alone, or as safetensors",
                      printable);
}

static bool push_call(Machine *machine) {
    const PickleValue *arguments = pop(machine, PICKLE_LIST), *callee = pop(machine, PICKLE_GLOBAL);
    if (!arguments || !callee)
        return false;
    if (g_str_equal(callee->text, ORDERED_DICT))
        return !arguments->items->len && push_container(machine, PICKLE_DICT, 0);
    return push(machine, (PickleValue){PICKLE_CALL, .text = callee->text, .items = g_ptr_array_ref(arguments->items)});
}

static bool push_external(Machine *machine) {
    const PickleValue *id = pop(machine, PICKLE_LIST);
    return id && push(machine, (PickleValue){PICKLE_EXTERNAL, .items = g_ptr_array_ref(id->items)});
}

static bool remember(Machine *machine, uint64_t slot) {
    g_hash_table_insert(machine->memo, GSIZE_TO_POINTER(slot), peek(machine, 0));
    return peek(machine, 0) != NULL;
}

static bool recall(Machine *machine, uint64_t slot) {
    g_ptr_array_add(machine->stack, g_hash_table_lookup(machine->memo, GSIZE_TO_POINTER(slot)));
    return peek(machine, 0) != NULL;
}

static bool step(Machine *machine, Instruction instruction, uint64_t operand) {
    switch (instruction) {
    case PROTO:
        return operand <= MAX_PROTOCOL || fail_input(machine->refusal, "its pickle has protocol %d", (int)operand);
    case FRAME:
        return true;
    case STOP:
        return (machine->pickle->root = peek(machine, 0)) != NULL;
    case MARK:
        g_ptr_array_add(machine->stack, NULL);
        return true;
    case NONE:
        return push(machine, (PickleValue){.kind = PICKLE_NONE});
    case NEWTRUE:
    case NEWFALSE:
        return push(machine, (PickleValue){PICKLE_BOOLEAN, .integer = instruction == NEWTRUE});
    case BININT:
    case BININT1:
    case BININT2:
        return push(machine, (PickleValue){PICKLE_INTEGER, .integer = (int32_t)operand});
    case LONG1:
        return push_long(machine, operand);
    case BINFLOAT:
        return push_real(machine, operand);
    case BINUNICODE:
    case SHORT_BINUNICODE:
        return push_text(machine, operand);
    case BINBYTES:
    case SHORT_BINBYTES:
        return take(machine, operand) && push(machine, (PickleValue){.kind = PICKLE_BYTES});
    case EMPTY_TUPLE:
    case EMPTY_LIST:
        return push_container(machine, PICKLE_LIST, 0);
    case TUPLE1:
    case TUPLE2:
    case TUPLE3:
        return push_container(machine, PICKLE_LIST, 1 + instruction - TUPLE1);
    case TUPLE:
        return push_container(machine, PICKLE_LIST, TO_MARK);
    case EMPTY_DICT:
        return push_container(machine, PICKLE_DICT, 0);
    case APPEND:
    case APPENDS:
        return extend(machine, PICKLE_LIST, instruction == APPEND ? 1 : TO_MARK);
    case SETITEM:
    case SETITEMS:
        return extend(machine, PICKLE_DICT, instruction == SETITEM ? 2 : TO_MARK);
    case BUILD: // the attributes of an OrderedDict, such as a state_dict's _metadata
        return pop(machine, PICKLE_DICT) && peek(machine, 0) && peek(machine, 0)->kind == PICKLE_DICT;
    case GLOBAL:
        for (int line = 0; line < 2; line++)
            if (!push_line(machine))
                return false;
        return push_global(machine);
    case STACK_GLOBAL:
        return push_global(machine);
    case REDUCE:
        return push_call(machine);
    case BINPERSID:
        return push_external(machine);
    case BINPUT:
    case LONG_BINPUT:
        return remember(machine, operand);
    case MEMOIZE:
        return remember(machine, g_hash_table_size(machine->memo));
    case BINGET:
    case LONG_BINGET:
        return recall(machine, operand);
    }
    return fail_input(machine->refusal, "its pickle has the instruction 0x%02X, which builds no tensor, dict or list",
                      instruction);
}

static bool run(Machine *machine) {
    for (int count = 0; !machine->pickle->root; count++) {
        if (count == MAX_INSTRUCTIONS)
            return fail_input(machine->refusal, "its pickle has more than %d instructions", MAX_INSTRUCTIONS);
        const uint8_t *instruction = (const uint8_t *)take(machine, 1);
        if (!instruction || !take(machine, operand_bytes[*instruction]))
            return false;
        uint64_t operand = 0;
        memcpy(&operand, instruction + 1, operand_bytes[*instruction]);
        if (!step(machine, *instruction, GUINT64_FROM_LE(operand)))
            return false;
    }
    return true;
}

static void value_free(void *value) {
    g_clear_pointer(&((PickleValue *)value)->items, g_ptr_array_unref);
    g_free(value);
}

bool pickle_read(Pickle *pickle, const void *bytes, size_t size, bool (*is_known)(const char *global), GError **error) {
    *pickle = (Pickle){.values = g_ptr_array_new_with_free_func(value_free), .texts = g_string_chunk_new(4096)};
    if (size > MAX_BYTES)
        return fail_input(error, "its pickle has more than %d bytes beside the tensors", MAX_BYTES);
    g_autoptr(GPtrArray) stack = g_ptr_array_new();
    g_autoptr(GHashTable) memo = g_hash_table_new(NULL, NULL);
    GError *refusal = NULL;
    Machine machine = {pickle, bytes, (const char *)bytes + size, stack, memo, is_known, &refusal};
    if (run(&machine))
        return true;
    if (!refusal)
        return fail_input(error, "its pickle is damaged before byte %td", machine.at - (const char *)bytes);
    g_propagate_error(error, refusal);
    return false;
}

void pickle_clear(Pickle *pickle) {
    g_clear_pointer(&pickle->values, g_ptr_array_unref);
    g_clear_pointer(&pickle->texts, g_string_chunk_free);
}

const PickleValue *pickle_item(const PickleValue *value, guint index, PickleKind kind) {
    const PickleValue *item = value && value->items && index < value->items->len ? value->items->pdata[index] : NULL;
    return item && item->kind == kind ? item : NULL;
}
