// The Log panel follows the log of one model.

import { read } from "./api.js";
import { $, appendAndFollow, showChoices } from "./dom.js";
import { panelPoller } from "./poll.js";

const POLL_MS = 1000;
const MAX_CHARACTERS = 200_000;
let shown = { model: "", cursor: "" };

export const logPoller = panelPoller(load, POLL_MS, $("log-problem"));
export const showLogChoices = (models) => showChoices($("log-model"), models);

$("log-model").addEventListener("change", () => logPoller.refresh());

/** Switch the panel to `model`, and move the focus there. */
export function openLog(model) {
  $("log-model").value = model;
  $("log").focus();
  logPoller.refresh();
}

/** Empty the panel, so that the next poll reads the log from its start. */
export function forgetLog() {
  shown = { model: $("log-model").value, cursor: "" };
  $("log").replaceChildren();
}

/** Append what the selected model has logged since the last call. */
async function load() {
  if ($("log-model").value !== shown.model) forgetLog();
  const query = shown;
  if (!query.model) return;
  const { text, cursor } = await read("logs", query);
  if (shown !== query || !text) return;
  shown = { model: query.model, cursor };
  const box = $("log");
  if (box.textContent.length > 2 * MAX_CHARACTERS) {
    box.textContent = box.textContent.slice(-MAX_CHARACTERS);
  }
  appendAndFollow(box, text);
}
