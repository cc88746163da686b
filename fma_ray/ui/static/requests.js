// The Requests panel lists the latest requests. The panel beside it explains one of them: the one
// that the user has chosen, or else the slowest.

import { read } from "./api.js";
import { breakdown, phaseLabel, PHASES, timeBar } from "./breakdown.js";
import { $, el, emptyRow, show, showChoices } from "./dom.js";
import { clock, keyName, milliseconds, number, phrase } from "./format.js";
import { fullName } from "./names.js";
import { panelPoller } from "./poll.js";

const POLL_MS = 2000;
const LISTED_REQUESTS = 50;
const COLUMNS = 7;
const CLIENT_LEFT = 499;
const FILTERS = { id: $("request-id"), model: $("request-model"), key: $("request-key") };

let records = []; // The one that arrived last comes first.
let chosen = null;
let loadedQuery = null; // The filters that `records` answers, as JSON.

export const requestsPoller = panelPoller(load, POLL_MS, $("requests-problem"));

export function showRequestModels(models) {
  showChoices(FILTERS.model, [{ name: "", label: "All models" }, ...models]);
}

/** Offer these keys in the filter. One that is chosen stays there. */
export function showRequestKeys(keys) {
  const names = [...new Set([...keys, FILTERS.key.value])].filter(Boolean).sort();
  showChoices(FILTERS.key, [{ name: "", label: "All keys" }, ...names.map((name) => ({ name }))]);
}

/** Look up the request with this id, and move the focus to its explanation. */
export function openRequest(id) {
  FILTERS.id.value = id;
  FILTERS.model.value = FILTERS.key.value = "";
  $("request-panel").focus();
  follow();
}

for (const filter of Object.values(FILTERS)) filter.addEventListener("input", follow);
$("follow").addEventListener("change", () => $("follow").checked && follow());
// The rows stand still once the user is among them.
$("requests").addEventListener("focusin", () => ($("follow").checked = false));
$("requests").addEventListener("click", ({ target }) => {
  const index = target.closest("tr").dataset.index;
  if (index === undefined) return;
  $("follow").checked = false;
  chosen = records[index];
  draw();
});
showRequestKeys([]);
show($("phases"), Object.entries(PHASES).map((phase) => el("li", {}, phaseLabel(...phase))));

function follow() {
  $("follow").checked = true;
  chosen = null;
  requestsPoller.refresh();
}

async function load() {
  const query = { id: FILTERS.id.value.trim(), model: FILTERS.model.value, key: FILTERS.key.value };
  const isHeld = () => !$("follow").checked && loadedQuery === JSON.stringify(query);
  if (isHeld()) return;
  const { requests } = await read("requests", { ...query, limit: LISTED_REQUESTS });
  if (isHeld()) return;
  records = requests.toSorted((a, b) => b.time - a.time);
  loadedQuery = JSON.stringify(query);
  draw();
}

function draw() {
  const [slowest] = records.toSorted((a, b) => b.total_ms - a.total_ms);
  const explained = chosen ?? slowest;
  const rows = records.map((record, index) => row(record, index, record === explained, slowest));
  const isFiltered = Object.values(FILTERS).some(({ value }) => value);
  const emptyText = isFiltered ? "No request matches." : "No request has ended yet.";
  show($("requests"), rows.length ? rows : emptyRow(emptyText, COLUMNS));
  show($("request-title"), chosen || records.length < 2 ? "Request" : "Slowest of these requests");
  show($("request"), explained && details(explained));
}

function row(record, index, isExplained, slowest) {
  const { prompt_tokens: prompt, completion_tokens: completion } = record;
  const time = clock(record.time);
  const button = { class: "link", "aria-label": `Explain the request at ${time}` };
  const tokens = `${number(prompt)}${completion === null ? "" : ` + ${number(completion)}`}`;
  return el(
    "tr",
    { "data-index": index, "aria-current": isExplained && "true" },
    el("td", { class: "when" }, el("button", button, time)),
    el("td", { class: "what" }, askedName(record)),
    el("td", { class: "who" }, keyName(record.key)),
    el("td", { class: "status" }, statusPill(record)),
    el("td", { class: "number tokens" }, tokens),
    el("td", { class: "number total" }, milliseconds(record.total_ms)),
    el("td", { class: "parts" }, timeBar(breakdown(record), slowest.total_ms)),
  );
}

function details(record) {
  const parts = breakdown(record);
  const { prompt_tokens: prompt, completion_tokens: completion, first_token_ms: first } = record;
  const tokens = phrase(
    prompt !== null && `${number(prompt)} in`,
    completion !== null && `${number(completion)} out`,
    record.stream && first !== null && `the first after ${milliseconds(first)}`,
  );
  const facts = {
    Model: record.name === record.model ? record.model : phrase(record.name, record.model),
    Key: keyName(record.key),
    Route: phrase(record.route, record.stream && "streamed"),
    Status: phrase(record.status, record.error ?? record.outcome),
    Engine: phrase(record.engine, record.start),
    Tokens: tokens,
    Arrived: new Date(record.time * 1000).toLocaleString("sv"), // This gives ISO's order.
    Id: record.id,
  };
  const entry = (term, value) => el("div", {}, el("dt", {}, term), el("dd", {}, value));
  const part = ({ phase, label, ms }) => entry(phaseLabel(phase, label), milliseconds(ms));
  const known = Object.entries(facts).filter(([, value]) => value);
  return [
    el("p", { class: "explanation" }, record.explanation),
    timeBar(parts, record.total_ms),
    el("dl", { class: "times" }, parts.map(part)),
    el("dl", { class: "facts" }, known.map((fact) => entry(...fact))),
  ];
}

function askedName({ model, name, route }) {
  return model === null ? (name ?? route) : fullName(model, name ?? model);
}

function statusPill({ status, error }) {
  const isFailure = status !== CLIENT_LEFT && (status >= 400 || error !== null);
  const tone = isFailure ? "failed" : status === CLIENT_LEFT ? "" : "awake";
  const title = status === CLIENT_LEFT ? "Its client left" : error;
  return el("span", { class: `pill ${tone}`, title }, status);
}
