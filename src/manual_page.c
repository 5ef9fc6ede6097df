// Prints kvcal-mpi(1) from the tables that also drive --help.
#include <stdio.h>

#include "job/options.h"

// Begins with a character of no width, so that no text is taken for a request.
static void print_line(const char *text) {
    printf("\\&");
    for (; *text; text++)
        if (*text == '-' || *text == '\\')
            printf("\\%c", *text == '-' ? '-' : 'e');
        else
            putchar(*text);
    printf("\n");
}

static void print_entry(const char *prefix, const char *name, const char *operand, const char *help) {
    g_autofree char *label = g_strconcat(prefix, name, operand && *operand ? " " : NULL, operand, NULL);
    printf(".TP\n.B ");
    print_line(label);
    print_line(help);
}

static void print_option(const Option *option) {
    print_entry("--", option->name, option->placeholder, option->help);
    g_autoptr(GString) note = g_string_new(NULL);
    for (Command command = 0; command < COMMAND_COUNT; command++)
        if (option_applies(option, command))
            g_string_append_printf(note, "%s%s", note->len ? ", " : "For ", command_table[command].name);
    if (__builtin_popcount(option->commands) == COMMAND_COUNT)
        g_string_assign(note, "For every command");
    g_string_append(note, ".");
    if (option->fallback)
        g_string_append_printf(note, " Default: %s.", option->fallback);
    printf(".br\n");
    print_line(note->str);
}

int main(void) {
    printf(".TH KVCAL-MPI 1 \"\" \"kvcal " KVCAL_VERSION "\"\n.nh\n.ad l\n"
           ".SH NAME\nkvcal\\-mpi \\- " KVCAL_DESCRIPTION "\n"
           ".SH SYNOPSIS\n.B kvcal\\-mpi\n[COMMAND] [JOB.yaml] [flags]\n"
           ".SH DESCRIPTION\nThe command defaults to the job file's, else to calibrate. A job file has the key command "
           "and the flags' names as keys; flags override it. Under mpirun or srun, the ranks share the work.\n"
           ".SH COMMANDS\n");
    for (Command command = 0; command < COMMAND_COUNT; command++)
        print_entry("", command_table[command].name, command_table[command].operand, command_table[command].help);
    printf(".SH OPTIONS\n");
    for (const Option *option = option_table; option->name; option++)
        print_option(option);
    printf(".SH EXIT STATUS\n0 when done, %d for a failure, %d for bad usage or input, and %d if a signal stopped a "
           "job that the same command resumes.\n"
           ".SH FILES\nUnder the program's prefix, share/kvcal holds the whole manual (README.md and docs/), job files "
           "(jobs/) and batch scripts for Slurm (slurm/).\n",
           EXIT_FAILED, EXIT_BAD_INPUT, EXIT_STOPPED);
    return fflush(stdout) != 0;
}
