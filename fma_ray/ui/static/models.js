// The models: their states, their queues with the reasons, and the buttons.

import { post } from "./api.js";
import { $, el, empty, show } from "./dom.js";
import { bytes, colour, phrase, plural, seconds } from "./format.js";
import { openLog } from "./log.js";

// An order holds a connection until it is done, and a browser opens only six to a server.
const MAX_ORDERS = 3;
const LOG_TAIL = " The end of its log";
const orders = new Set();
const refusals = new Map(); // By model: why its last order failed, and in which state.
let latest;

export function showModels(status = latest) {
  latest = status;
  const words = $("filter").value.trim().toLowerCase();
  const rows = status.models
    .filter((model) => keywords(model).includes(words))
    .map((model) => row(model, status.launchers));
  const none = words ? "No model matches." : "There are no models. Add some with fma apply.";
  show($("models"), rows.length ? rows : el("tr", {}, el("td", {}, empty(none))));
}

export function takeOrders(refresh) {
  $("filter").addEventListener("input", () => showModels());
  $("models").addEventListener("click", async ({ target }) => {
    const { verb, model } = target.dataset;
    if (!verb || target.getAttribute("aria-disabled")) return;
    if (verb === "log") return openLog(model);
    const order = { verb, model };
    orders.add(order);
    refusals.delete(model);
    showModels();
    try {
      await post(`fma/v1/${verb}`, { model });
    } catch (error) {
      const { state } = latest.models.find(({ name }) => name === model) ?? {};
      refusals.set(model, { state, message: `It did not ${verb}: ${error.message}` });
    }
    await refresh();
    orders.delete(order);
    showModels();
  });
}

function keywords({ name, aliases, state, waiting }) {
  return [name, ...aliases, state, waiting ? "waiting" : ""].join("\n").toLowerCase();
}

function row(model, launchers) {
  const { name, aliases, state, waiting, why_waiting: why } = model;
  const own = (list) => launchers.flatMap((l) => l[list]).filter((item) => item.model === name);
  const engines = own("engines");
  if (refusals.get(name)?.state !== state) refusals.delete(name);
  const problem = refusals.get(name)?.message ?? model.error;
  const doing = activity(engines, state);
  const queue = waiting > 0 && `${plural(waiting, "request")} waiting ${seconds(model.waited_s)}`;
  return el(
    "tr",
    { "data-model": name },
    el(
      "th",
      { scope: "row", title: [name, ...aliases].join("\n") },
      el("b", { class: "name", style: colour(name) }, name),
      aliases.length > 0 && el("small", {}, aliases.join(", ")),
    ),
    el("td", { class: "state" }, el("span", { class: `pill ${state}` }, state)),
    el(
      "td",
      { class: "about" },
      queue && el("p", { class: "queue", title: why }, el("b", {}, queue), " ", why),
      problem && el("p", { class: "problem", title: problem }, problem.split(LOG_TAIL)[0]),
      !queue && !problem && el("p", { title: doing }, doing),
      own("downloads").map(download),
    ),
    el(
      "td",
      { class: "buttons" },
      button("Wake", name, state !== "awake"),
      button("Sleep", name, engines.some((engine) => engine.state === "awake")),
      button("Log", name, true),
    ),
  );
}

function activity(engines, state) {
  const engine = engines.find((candidate) => candidate.state === state);
  if (!engine) return "";
  if (state === "starting") return phrase(seconds(engine.state_s), engine.message);
  const inFlight = engines.reduce((sum, { in_flight }) => sum + (in_flight ?? 0), 0);
  return phrase(
    inFlight > 0 && `${inFlight} in flight`,
    engines.length > 1 && plural(engines.length, "engine"),
    engines.some(({ pinned }) => pinned) && "pinned",
    engine.start_s !== null && `last start ${engine.start}, ${seconds(engine.start_s)}`,
  );
}

function download({ done_bytes: done, total_bytes: total }) {
  const bar = el("progress", { value: total > 0 && done, max: total, "aria-label": "Download" });
  return el("p", {}, bar, total > 0 && ` ${bytes(done)} of ${bytes(total)}`);
}

function button(label, model, makesSense) {
  const verb = label.toLowerCase();
  const busy = [...orders].some((order) => order.verb === verb && order.model === model);
  const possible = verb === "log" || (makesSense && !busy && orders.size < MAX_ORDERS);
  // A button that is `disabled` would lose the keyboard's focus.
  const states = { "aria-disabled": !possible && "true", "aria-busy": busy && "true" };
  const meaning = { "data-verb": verb, "data-model": model, "aria-label": `${label} ${model}` };
  return el("button", { ...meaning, ...states }, label);
}
