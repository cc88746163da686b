// The log of one model, followed.

import { read } from "./api.js";
import { $ } from "./dom.js";

const KEPT_CHARACTERS = 200_000;
let shown = { model: "", cursor: "" };

$("log-model").addEventListener("change", followLog);

export function openLog(model) {
  $("log-model").value = model;
  $("log").focus();
  followLog();
}

export async function followLog() {
  const [model, box] = [$("log-model").value, $("log")];
  if (model !== shown.model) {
    shown = { model, cursor: "" };
    box.replaceChildren();
  }
  if (!model) return;
  const asked = shown;
  // The next poll tries again, and the status tells of an outage.
  const reply = await read("logs", asked).catch(() => null);
  if (shown !== asked || !reply?.text) return;
  shown = { model, cursor: reply.cursor };
  const atTheEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 20;
  box.append(reply.text);
  if (box.textContent.length > 2 * KEPT_CHARACTERS) {
    box.textContent = box.textContent.slice(-KEPT_CHARACTERS);
  }
  if (atTheEnd) box.scrollTop = box.scrollHeight;
}
