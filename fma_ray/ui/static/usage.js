// The Usage panel has the totals of requests and tokens for each key, and for each model.

import { read } from "./api.js";
import { $, el, emptyRow, show } from "./dom.js";
import { keyName, number, percent, plural, seconds } from "./format.js";
import { fullName } from "./names.js";
import { panelPoller } from "./poll.js";
import { showRequestKeys } from "./requests.js";

const POLL_MS = 5000;
const MAX_ROWS = 100;

// Each column of figures has a heading, and a function that formats a total for it.
const COLUMNS = [
  ["Requests", ({ requests }) => number(requests)],
  ["Failed", ({ failed }) => number(failed)],
  ["Tokens in", (total) => tokens(total, total.prompt_tokens)],
  ["Tokens out", (total) => tokens(total, total.completion_tokens)],
];
const GPU_TIME = ["GPU time", ({ gpu_seconds: time }) => (time ? seconds(time) : number(time))];

export const usagePoller = panelPoller(load, POLL_MS, $("usage-problem"));

$("usage-period").addEventListener("change", () => usagePoller.refresh());

async function load() {
  const since = $("usage-period").value;
  const byKey = (await read("usage", { by: "key", since })).usage;
  const byModel = (await read("usage", { by: "model", since })).usage;
  const modelName = ({ model }) => (model === null ? "no model" : fullName(model));
  show($("usage-by-key"), table(byKey, "Key", ({ key }) => keyName(key), COLUMNS));
  show($("usage-by-model"), table(byModel, "Model", modelName, [...COLUMNS, GPU_TIME]));
  showRequestKeys(byKey.map(({ key }) => key));
}

/** Draw the first totals, which are the largest, each with a bar for its part of the tokens. */
function table(totals, heading, nameOf, columns) {
  const size = (total) => total.prompt_tokens + total.completion_tokens; // Null counts as 0.
  const sum = totals.reduce((count, total) => count + size(total), 0);
  const row = (total) =>
    el(
      "tr",
      { style: { "--part": percent(size(total) / (sum || 1)) } },
      el("th", { scope: "row" }, nameOf(total)),
      columns.map(([, format]) => el("td", { class: "number" }, format(total))),
    );
  const rest = totals.length - MAX_ROWS;
  const headings = columns.map(([text]) => el("th", { scope: "col", class: "number" }, text));
  return [
    el("thead", {}, el("tr", {}, el("th", { scope: "col" }, heading), headings)),
    el(
      "tbody",
      {},
      totals.slice(0, MAX_ROWS).map(row),
      rest > 0 && emptyRow(`fma usage lists ${rest} more.`, columns.length + 1),
      totals.length === 0 && emptyRow("Nothing was used in this period.", columns.length + 1),
    ),
  ];
}

/** Format a count of tokens, and mark it if it leaves some requests out. */
function tokens({ uncounted }, count) {
  if (!uncounted || count === null) return number(count);
  const title = `The tokens of ${plural(uncounted, "request")} are not known.`;
  return el("span", { title }, `≥ ${number(count)}`);
}
