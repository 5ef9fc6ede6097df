// Weight formats: the recommended one's texts beside the reference's, then all formats' figures.
#include "output/weight_table.h"

#include <math.h>
#include <stdio.h>

enum { NAME_WIDTH = 8 };

static const double MIB = 1 << 20;

// On one line. A model may write anything, and a terminal would obey it.
static void print_text(const char *text) {
    for (; *text; text = g_utf8_next_char(text))
        if (*text == '\n' || *text == '\t')
            fputs(*text == '\n' ? "\\n" : "\\t", stdout);
        else if (g_unichar_iscntrl(g_utf8_get_char(text)))
            printf("\\x%02x", g_utf8_get_char(text));
        else
            fwrite(text, g_utf8_next_char(text) - text, 1, stdout);
    putchar('\n');
}

static void print_output(const json_t *entry, const char *arm, bool is_reference) {
    const json_t *output = json_object_get(json_object_get(entry, "outputs"), arm);
    const json_t *passed = json_object_get(output, "passed");
    printf("  %-*s %s", NAME_WIDTH, arm, !passed ? "" : json_is_true(passed) ? "[right] " : "[wrong] ");
    if (!is_reference && json_is_true(json_object_get(output, "same"))) {
        puts("(the same)");
        return;
    }
    if (!is_reference)
        printf("(differs from token %d on) ", json_member_count(output, "shared_tokens") + 1);
    print_text(json_member_text(output, "text", ""));
}

static void print_side_by_side(const json_t *entries, const char *title, const char *reference, const char *other) {
    printf("\n%s\n\n", title);
    size_t i;
    json_t *entry;
    json_array_foreach(entries, i, entry) {
        if (json_object_get(entry, "skill"))
            printf("%s: ", json_member_text(entry, "skill", ""));
        print_text(json_member_text(entry, "prompt", ""));
        print_output(entry, reference, true);
        if (!g_str_equal(other, reference))
            print_output(entry, other, false);
    }
}

static void print_figures(const json_t *summary, const json_t *arms) {
    const json_t *first = json_array_get(arms, 0);
    size_t i, judged = 0;
    json_t *each;
    json_array_foreach(json_object_get(summary, "checks"), i, each)
        judged += json_object_get(each, "answers") != NULL;
    int spans = json_member_count(first, "spans");
    printf("\nKL from F32 in nats, on %d span%s of %d tokens, %d scored in each.\n\n", spans, spans == 1 ? "" : "s",
           json_member_count(first, "length"), json_member_count(first, "scored"));
    printf("%-*s %9s %6s %11s %9s %9s %9s %9s %8s %10s %7s\n", NAME_WIDTH, "format", "MiB", "bits", "perplexity",
           "cosine", "mean KL", "95% from", "to", "top-1 %", "same texts", "checks");
    json_array_foreach(arms, i, each) {
        g_autofree char *same = g_strdup_printf("%d/%zu", json_member_count(each, "same_generations"),
                                                json_array_size(json_object_get(summary, "generations")));
        printf("%-*s %9.1f %6.2f %11.3f %9.6f %9.3g %9.3g %9.3g %8.1f %10s %5d/%zu\n", NAME_WIDTH,
               json_member_text(each, "arm", ""), json_member_number(each, "bytes") / MIB,
               json_member_number(each, "bits"), json_member_number(each, "ppl"), json_member_number(each, "cosine"),
               json_member_number(each, "mean_kl"), json_member_number(each, "kl_low"),
               json_member_number(each, "kl_high"), 100 * json_member_number(each, "top1"), same,
               json_member_count(each, "checks_passed"), judged);
    }
}

static void print_recommendation(const json_t *summary, const json_t *arms) {
    const json_t *advice = json_object_get(summary, "recommendation"), *first = json_array_get(arms, 0);
    size_t i;
    json_t *arm;
    json_array_foreach(arms, i, arm) {
        if (!json_equal(json_object_get(arm, "arm"), json_object_get(advice, "arm")))
            continue;
        printf("\nRecommended: %s, the smallest of llama.cpp's formats here whose KL is within --max-kl %g.\n"
               "It has %.0f%% of F32's size, and its perplexity differs by %+.2f%%.\n",
               json_member_text(arm, "arm", ""), json_member_number(advice, "max_kl"),
               100 * json_member_number(arm, "bytes") / json_member_number(first, "bytes"),
               100 * (json_member_number(arm, "ppl") / json_member_number(first, "ppl") - 1));
        if (json_object_get(arm, "file"))
            printf("Its file is %s.\n", json_member_text(arm, "file", ""));
    }
    if (json_object_get(summary, "no_gguf"))
        printf("There are no GGUF files: %s.\n", json_member_text(summary, "no_gguf", ""));
}

void weight_table_print(const json_t *summary) {
    const json_t *arms = json_object_get(summary, "arms");
    const char *reference = json_member_text(json_array_get(arms, 0), "arm", ""),
               *recommended = json_member_text(json_object_get(summary, "recommendation"), "arm", reference);
    printf("%.0f parameters", json_member_number(summary, "parameters"));
    if (!isnan(json_member_number(summary, "step")))
        printf(", at step %.0f", json_member_number(summary, "step"));
    if (!isnan(json_member_number(summary, "tokens_seen")))
        printf(", after %.0f tokens", json_member_number(summary, "tokens_seen"));
    printf("\n");
    print_side_by_side(json_object_get(summary, "generations"),
                       "Continuations with the same random draws; summary.json has every format's.", reference,
                       recommended);
    print_side_by_side(json_object_get(summary, "checks"), "English checks.", reference, recommended);
    print_figures(summary, arms);
    print_recommendation(summary, arms);
}
