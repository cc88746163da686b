// The Log panel follows the log of one model.

import { read } from "./api.js";
import { $ } from "./dom.js";

const MAX_CHARACTERS = 200_000;
let shown = { model: "", cursor: "" };

$("log-model").addEventListener("change", followLog);

/** Switch the panel to `model`, and move the focus there. */
export function openLog(model) {
  $("log-model").value = model;
  $("log").focus();
  followLog();
}

/** Append what the selected model has logged since the last call. */
export async function followLog() {
  const model = $("log-model").value;
  const box = $("log");
  if (model !== shown.model) {
    shown = { model, cursor: "" };
    box.replaceChildren();
  }
  if (!model) return;
  const query = shown;
  // An error is ignored, because the next poll tries again and the header reports an outage.
  const response = await read("logs", query).catch(() => null);
  // `shown` has changed if another model was selected, or another call got this text first.
  if (shown !== query || !response?.text) return;
  shown = { model, cursor: response.cursor };
  const wasScrolledToEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 20;
  box.append(response.text);
  if (box.textContent.length > 2 * MAX_CHARACTERS) {
    box.textContent = box.textContent.slice(-MAX_CHARACTERS);
  }
  if (wasScrolledToEnd) box.scrollTop = box.scrollHeight;
}
