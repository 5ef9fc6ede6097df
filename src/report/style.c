#include "report/style.h"

#include "report/shades.h"

// The series' colours follow Okabe and Ito's, made darker or lighter for their background.
static const char STYLE[] =
    ":root{color-scheme:light dark;--paper:#fff;--ink:#1b1f24;--faint:#57606a;--line:#d8dde3;--tint:#eef4fa;"
    "--alarm:#fdf0e3;--mark:#ffe27a;"
    "--c0:#1b1f24;--c1:#0072b2;--c2:#d55e00;--c3:#00875f;--c4:#b8548c;--c5:#a87400;--c6:#3a9bd1}\n"
    "@media(prefers-color-scheme:dark){:root{--paper:#14171c;--ink:#e6e9ed;--faint:#a3adb8;--line:#343b45;"
    "--tint:#1d2a38;--alarm:#38291a;--mark:#6b5500;"
    "--c0:#fff;--c1:#56b4e9;--c2:#ff8340;--c3:#2fc79b;--c4:#e595c1;--c5:#f0e442;--c6:#9a9cff}}\n"
    "body{max-width:1000px;margin:0 auto;padding:16px 16px 48px;background:var(--paper);color:var(--ink);"
    "font:15px/1.45 system-ui,sans-serif;overflow-wrap:break-word;print-color-adjust:exact}\n"
    "h1{font-size:24px;margin:8px 0 0}h1+p,figcaption,.lead,summary,th{color:var(--faint)}\n"
    "h2{font-size:19px;margin:34px 0 6px;padding-top:12px;border-top:1px solid var(--line)}\n"
    "p{margin:6px 0}.lead,figure,details{margin:16px 0 6px}summary{cursor:pointer}pre{white-space:pre-wrap}\n"
    ".answer,.warning{margin:10px 0;padding:8px 14px;border-left:4px solid var(--c1);background:var(--tint)}\n"
    ".answer{font-size:17px}.answer+.answer{margin-top:-10px;padding-top:0}"
    ".warning{border-color:var(--c2);background:var(--alarm)}\n"
    ".wide{overflow-x:auto}table{border-collapse:collapse;font-variant-numeric:tabular-nums}\n"
    ".figures{margin:6px 0 10px;font-size:13.5px}.figures :is(td,th){padding:3px 5px;text-align:right;"
    "vertical-align:baseline;white-space:nowrap;border-bottom:1px solid var(--line)}\n"
    ".figures :is(.name,.flags,.prose){text-align:left;unicode-bidi:plaintext}.stressed{background:var(--tint)}\n"
    ".figures td.name:first-child{max-width:300px;white-space:normal}.figures th{font-weight:400}"
    ".figures td.flags{min-width:220px;font:12.5px ui-monospace,monospace;white-space:normal;user-select:all}\n"
    ".figures td.prose{min-width:200px;white-space:pre-wrap;overflow-wrap:anywhere}\n"
    ".flags span{white-space:nowrap}.figures :is(td,th)+:is(.name,.flags,.prose){padding-left:14px}\n"
    "mark{padding:0 1px;outline:1px solid var(--faint);background:var(--mark);color:inherit}\n"
    ".heat{table-layout:fixed;width:100%;min-width:calc(70px + var(--layers)*10px);"
    "max-width:calc(70px + var(--layers)*44px);font-size:12px;line-height:20px;text-align:center}\n"
    ".heat col:first-child{width:70px}.heat :is(td,th){padding:0;font-weight:400}\n"
    ".heat td{border:1px solid var(--paper);overflow:hidden;white-space:nowrap}.heat .apart td{border-top-width:7px}\n"
    ".dense{font-size:10px;line-height:14px}.dense th{text-align:left}"
    ".heat th:first-child{padding-right:6px;text-align:right;white-space:nowrap}\n"
    ".legend{font-size:13px}.legend span{display:inline-block;min-width:48px;padding:0 4px;text-align:center}\n"
    ".half{display:inline-block;width:490px;max-width:100%;margin-right:5px;vertical-align:top}"
    ".half figcaption{min-height:66px;padding-right:20px}\n"
    ".plot{display:block;width:100%;min-width:760px}.half .plot{min-width:0}\n"
    "text{font-size:13px;fill:var(--ink)}.middle{text-anchor:middle}.end{text-anchor:end}\n"
    "path{fill:none;stroke:currentColor;stroke-width:1.6;vector-effect:non-scaling-stroke}\n"
    ".grid,.frame,.rule{stroke:var(--faint);stroke-width:1}.grid{stroke:var(--line)}.rule{stroke-dasharray:2 3}\n"
    ".dashed{stroke-dasharray:5 4;stroke-width:1.2}.hollow{fill:var(--paper)}"
    ".filled,.small{fill:currentColor;stroke:var(--paper);stroke-width:.8}.small{stroke:none}\n"
    ".c0{color:var(--c0)}.c1{color:var(--c1)}.c2{color:var(--c2)}.c3{color:var(--c3)}.c4{color:var(--c4)}"
    ".c5{color:var(--c5)}.c6{color:var(--c6)}\n"
    ".key,.strips{display:flex;flex-wrap:wrap;gap:4px 16px;font-size:13px}.key svg{margin-right:5px;"
    "vertical-align:middle}\n"
    ".strips figure{max-width:100%;margin:4px 0}.strips img{display:block;width:100%;image-rendering:pixelated}"
    ".strips div{display:flex;font-size:10px;color:var(--faint)}.strips span{flex:1;text-align:center}"
    ".strips figcaption{color:var(--ink);line-height:1}\n";

void page_open_html(Page *page, const char *title) {
    // Should markup ever get through, the policy still keeps it from running or loading anything.
    page_markup(page, "<!doctype html>\n<html lang=en><meta charset=utf-8>\n"
                      "<meta http-equiv=Content-Security-Policy content=\"default-src 'none'; img-src data:; "
                      "style-src 'unsafe-inline'\">\n"
                      "<meta name=viewport content=\"width=device-width\"><link rel=icon href=\"data:,\">\n");
    page_element(page, "title", title);
    page_markup(page, "\n<style>%s", STYLE);
    for (int shade = 0; shade < SHADES; shade++)
        page_markup(page, ".s%d{background:#%02x%02x%02x;color:#%s}", shade, shade_colours[shade][0],
                    shade_colours[shade][1], shade_colours[shade][2], shade < LIGHT_SHADES_FROM ? "fff" : "000");
    page_markup(page, "</style>\n");
    page_element(page, "h1", title);
}
