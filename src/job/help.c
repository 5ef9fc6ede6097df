#include "job/help.h"

#include <stdio.h>
#include <string.h>

enum { LABEL_WIDTH = 36, LINE_WIDTH = 110 };

static void print_entry(const char *label, const char *text) {
    int column = printf("  %-*s", LABEL_WIDTH - 3, label);
    g_auto(GStrv) words = g_strsplit(text, " ", -1);
    for (char **word = words; *word; word++) {
        if (column + (int)strlen(*word) >= LINE_WIDTH)
            column = printf("\n%*s", LABEL_WIDTH - 1, "") - 1;
        column += printf(" %s", *word);
    }
    printf("\n");
}

static void print_option(const Option *option, bool for_all_commands) {
    g_autofree char *label = g_strdup_printf("--%s %s", option->name, option->placeholder ? option->placeholder : "");
    g_autoptr(GString) text = g_string_new(NULL);
    unsigned runs = option->commands & (1 << CALIBRATE | 1 << EVALUATE | 1 << EXTRACT);
    if (for_all_commands && __builtin_popcount(runs) == 1)
        g_string_printf(text, "%s: ", command_table[__builtin_ctz(runs)].name);
    g_string_append(text, option->help);
    if (option->fallback)
        g_string_append_printf(text, " (default: %s)", option->fallback);
    print_entry(label, text->str);
}

void help_print(const Options *options) {
    const CommandInfo *command = &command_table[options->command];
    if (options->command_given) {
        printf("Usage: kvcal-mpi %s %s%s[flags]\n\n%c%s.\n", command->name, command->operand,
               *command->operand ? " " : "", g_ascii_toupper(*command->help), command->help + 1);
    } else {
        printf(
            "Usage: kvcal-mpi [COMMAND] [JOB.yaml] [flags]\n\n"
            "Finds how to store a language model's KV cache in few bits, and measures the cost on held-out text.\n"
            "The command defaults to the job file's, else to calibrate. Flags override the job file.\n\nCommands:\n");
        for (command = command_table; command < command_table + COMMAND_COUNT; command++)
            print_entry(command->name, command->help);
    }
    printf("\nFlags:\n");
    for (const Option *option = option_table; option->name; option++)
        if (!options->command_given || option_applies(option, options->command))
            print_option(option, !options->command_given);
}
