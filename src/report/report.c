// Which parts each command's report has. A terminal is read from its end and a page from its top, so the answer comes
// last on one and first on the other.
#include "report/report.h"

#include <stdio.h>
#include <unistd.h>

#include "cluster/cluster.h"
#include "report/arm_plots.h"
#include "report/arm_table.h"
#include "report/head_table.h"
#include "report/settings_table.h"
#include "report/size_table.h"
#include "report/stack_table.h"
#include "report/style.h"
#include "report/thumbnails.h"
#include "report/weight_table.h"
#include "report/worst_tokens.h"

static bool has(const json_t *summary, const char *key) {
    return json_object_get(summary, key) != NULL;
}

static void add_circumstances(Page *page, const json_t *summary) {
    int ranks = json_member_count(summary, "ranks");
    page_say(page, "%s on %s, %d rank%s, %.1f s", json_member_text(summary, "model", ""),
             json_member_text(summary, "device", ""), ranks, ranks == 1 ? "" : "s",
             json_member_number(summary, "seconds"));
    if (has(summary, "refusal"))
        page_warn(page, "Refused: %s.", json_member_text(summary, "refusal", ""));
}

static void add_answer(Page *page, const json_t *summary) {
    page_gap(page);
    (has(summary, "engine") ? page_chosen_setting : page_plan_answer)(page, summary);
    page_missed_limit(page, summary);
}

// mpirun gives its ranks a terminal even if its own output goes to a file.
static bool stdout_takes_colours(void) {
    const char *refusal = g_getenv("NO_COLOR"), *kind = g_getenv("TERM");
    return isatty(STDOUT_FILENO) && !cluster_was_launched() && !(refusal && *refusal) && kind &&
           !g_str_equal(kind, "dumb");
}

void report_print(const json_t *summary) {
    g_autoptr(GString) text = g_string_new(NULL);
    Page *page = &(Page){stdout_takes_colours() ? PAGE_COLOURED : PAGE_PLAIN, text};
    add_circumstances(page, summary);
    if (has(summary, "heads")) {
        page_plan(page, summary);
        page_sensitivity(page, summary);
        page_arms(page, summary);
        page_settings(page, summary);
        add_answer(page, summary);
    } else if (has(summary, "stacks")) {
        page_attention(page, summary);
        page_expert_load(page, summary);
        page_matrix_files(page, summary);
    } else if (has(summary, "generations")) {
        page_parameters(page, summary);
        page_side_by_side(page, summary);
        page_weight_formats(page, summary);
        page_texts(page, summary);
        page_weight_advice(page, summary);
    } else if (has(summary, "projection_only")) {
        page_packing(page, summary);
        page_measured_sizes(page, summary);
        page_projected_sizes(page, summary);
    } else {
        page_arms(page, summary);
    }
    fputs(text->str, stdout);
}

static void add_calibration(Page *page, const Results *results, const Tokenizer *tokenizer) {
    const json_t *summary = results->summary;
    add_answer(page, summary);
    page_settings(page, summary);
    page_heading(page, "Layers and heads");
    page_sensitivity(page, summary);
    page_plan(page, summary);
    page_heading(page, "What it costs");
    page_kl_against_bits(page, summary);
    page_predictions(page, results);
    page_kl_by_position(page, results);
    page_arms(page, summary);
    page_worst_tokens(page, results, tokenizer);
}

static void add_evaluation(Page *page, const Results *results, const Tokenizer *tokenizer) {
    page_intervals(page, results->summary);
    page_arms(page, results->summary);
    page_kl_against_bits(page, results->summary);
    page_kl_by_position(page, results);
    page_worst_tokens(page, results, tokenizer);
}

GString *report_html(const Results *results, const char *job, const Tokenizer *tokenizer) {
    const json_t *summary = results->summary;
    Page *page = &(Page){PAGE_HTML, g_string_new(NULL)};
    g_autofree char *title = g_strdup_printf("kvcal %s: %s", json_member_text(summary, "command", ""),
                                             json_member_text(summary, "model", ""));
    page_open_html(page, title);
    add_circumstances(page, summary);
    if (has(summary, "heads")) {
        add_calibration(page, results, tokenizer);
    } else if (has(summary, "stacks")) {
        page_matrix_files(page, summary);
        page_expert_load(page, summary);
        page_attention(page, summary);
        page_thumbnails(page, results);
    } else if (has(summary, "generations")) {
        page_parameters(page, summary);
        page_weight_advice(page, summary);
        page_weight_formats(page, summary);
        page_texts(page, summary);
        page_intervals(page, summary);
        page_side_by_side(page, summary);
    } else if (has(summary, "projection_only")) {
        page_projected_sizes(page, summary);
        page_measured_sizes(page, summary);
        page_packing(page, summary);
    } else {
        add_evaluation(page, results, tokenizer);
    }
    page_heading(page, "The job");
    page_say(page, "job.yaml, which repeats this run:");
    page_element(page, "pre", job);
    page_markup(page, "\n</html>\n");
    return page->text;
}
