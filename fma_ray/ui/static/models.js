// The Models panel shows each model's state, which requests are held up and why, and its buttons.

import { post } from "./api.js";
import { $, el, emptyRow, isIdleClick, show } from "./dom.js";
import { bytes, firstLines, phrase, plural, seconds } from "./format.js";
import { openLog } from "./log.js";
import { fullName } from "./names.js";

// A command holds a connection until it is done, and a browser opens only six to a server. So the
// page waits for the outcome of only this many, and leaves further commands to the server.
const MAX_AWAITED_COMMANDS = 2;
const COLUMNS = 4;
const BARE_EXIT = / (exited with code|was ended by signal) /;
const LOG_HINT = / An administrator can run `fma logs .*` for details\./;
const pendingCommands = new Set(); // The wake, sleep and stop commands that are under way.
// For each model, this holds why its last command failed. It is shown until the state changes.
const commandErrors = new Map();
let latestStatus;

const isAwake = (engine) => engine.state === "awake";

export function showModels(status = latestStatus) {
  latestStatus = status;
  const words = $("filter").value.toLowerCase().match(/\S+/g) ?? [];
  const keepers = new Map(
    status.launchers
      .flatMap(({ engines }) => engines)
      .flatMap((engine) => engine.kept.map(({ model }) => [model, engine.model])),
  );
  const rows = status.models
    .filter((model) => matches(model, words))
    .map((model) => row(model, status.launchers, keepers.get(model.name)));
  const why = words.length ? "No model matches." : "There are no models. Add some with fma apply.";
  show($("models"), rows.length ? rows : emptyRow(why, COLUMNS));
}

/** Clear the errors of commands that failed only because the server was away or locked. */
export function forgetTemporaryErrors() {
  for (const [model, { isTemporary }] of commandErrors) {
    if (isTemporary) commandErrors.delete(model);
  }
  if (latestStatus) showModels();
}

/** Listen to the filter and the buttons. `refresh` reloads the status after a command. */
export function handleModelButtons(refresh) {
  $("filter").addEventListener("input", () => showModels());
  $("models").addEventListener("click", async (event) => {
    const { verb, model } = event.target.dataset;
    if (!verb || isIdleClick(event)) return;
    if (verb === "log") return openLog(model);
    const command = { verb, model };
    const headers = pendingCommands.size < MAX_AWAITED_COMMANDS ? {} : { prefer: "respond-async" };
    pendingCommands.add(command);
    commandErrors.delete(model);
    showModels();
    try {
      await post(`fma/v1/${verb}`, { model }, { headers });
    } catch (error) {
      const { state } = latestStatus.models.find(({ name }) => name === model) ?? {};
      const message = `It did not ${verb}. ${error.message}`;
      commandErrors.set(model, { state, message, isTemporary: error.isTemporary });
    }
    await refresh();
    pendingCommands.delete(command);
    showModels();
  });
}

/** Whether each of `words` is in one of a model's names, or in its kind or its state. */
function matches({ name, aliases, adapters, presets, kind, state, waiting, paused }, words) {
  const heldUp = [waiting ? "waiting" : "", paused ? "paused" : ""];
  const names = [name, ...aliases, ...adapters, ...presets];
  const text = [...names, kind, state, ...heldUp].join("\n").toLowerCase();
  return words.every((word) => text.includes(word));
}

/** Draw a model's row. `keeper` is the model whose engine keeps its image, if there is one. */
function row(model, launchers, keeper) {
  const { name, aliases, state, waiting, paused, why_waiting: why } = model;
  const ofModel = (field) =>
    launchers.flatMap((launcher) => launcher[field]).filter((item) => item.model === name);
  const engines = ofModel("engines");
  if (commandErrors.get(name)?.state !== state) commandErrors.delete(name);
  const problem = commandErrors.get(name)?.message ?? model.error;
  const summary = activity(engines, state) || (keeper && `shares the engine of ${keeper}`);
  const queue = phrase(
    waiting > 0 && `${plural(waiting, "request")} waiting ${seconds(model.waited_s)}`,
    paused > 0 && `${plural(paused, "request")} paused ${seconds(model.paused_s)}`,
  );
  return el(
    "tr",
    { "data-model": name },
    el(
      "th",
      { scope: "row" },
      fullName(name),
      aliases.length > 0 && el("small", { title: firstLines(aliases) }, aliases.join(", ")),
    ),
    el("td", { class: "state" }, el("span", { class: `pill ${state}` }, state)),
    el(
      "td",
      { class: "about" },
      queue && el("p", { class: "queue" }, el("b", {}, queue), " ", why),
      problem && problemLine(problem, name, state),
      !queue && !problem && el("p", {}, summary),
      !queue && !problem && traits(model),
      !queue && !problem && adaptersAndPresets(model, engines),
      ofModel("downloads").map(downloadBar),
    ),
    el(
      "td",
      { class: "buttons" },
      button("Wake", name, state !== "awake" && waiting === 0),
      button(model.can_sleep ? "Sleep" : "Stop", name, engines.some(isAwake)),
      button("Log", name, true),
    ),
  );
}

/** Give the cause of a model's problem, and lead to its log if its engine has failed. */
function problemLine(problem, model, state) {
  const [message, ...log] = problem.trim().split("\n");
  const cause = message.replace(LOG_HINT, ""); // The link stands for that hint.
  // Where the server knows only how a process ended, the log's last line may give the cause.
  const lastLine = BARE_EXIT.test(cause) && log.length > 0 && el("samp", {}, log.at(-1));
  const attributes = { class: "link", "data-verb": "log", "data-model": model };
  const hasLog = state === "failed" || LOG_HINT.test(problem);
  const link = hasLog && el("button", attributes, "See its log");
  return el("p", { class: "problem", title: problem }, cause, " ", lastLine, link);
}

/** Describe what the engines of a model in `state` are doing. */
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

/** Say what a model is, what it takes of a device, and how long its context is. */
function traits({ kind, engine, share, max_model_len: context, lowered_from: own }) {
  const lowered = own ? `, lowered from ${own}` : "";
  const text = phrase(kind, share, context && `context ${context}${lowered}`);
  const title = phrase(text, engine && `served by ${engine}`);
  return text !== "" && el("p", { class: "names traits", title }, text);
}

/** Count a model's adapters and presets. The tooltip names them, with loaded adapters first. */
function adaptersAndPresets({ adapters, presets }, engines) {
  const loaded = new Set(engines.flatMap((engine) => engine.loaded_adapters));
  const inAll = plural(adapters.length, "adapter");
  const text = phrase(
    adapters.length > 0 && (loaded.size > 0 ? `${loaded.size} of ${inAll} loaded` : inAll),
    presets.length > 0 && plural(presets.length, "preset"),
  );
  const title = firstLines([
    ...presets.map((name) => `${name} (preset)`),
    ...[...loaded].map((name) => `${name} (loaded)`),
    ...adapters.filter((name) => !loaded.has(name)),
  ]);
  return text !== "" && el("p", { class: "names", title }, text);
}

function downloadBar({ done_bytes: done, total_bytes: total }) {
  const bar = el("progress", { value: total > 0 && done, max: total, "aria-label": "Download" });
  return el("p", {}, bar, total > 0 && ` ${bytes(done)} of ${bytes(total)}`);
}

function button(label, model, isApplicable) {
  const verb = label.toLowerCase();
  const busy = [...pendingCommands].some((other) => other.verb === verb && other.model === model);
  const isDisabled = busy || !isApplicable;
  const states = { "aria-disabled": isDisabled && "true", "aria-busy": busy && "true" };
  const identity = { "data-verb": verb, "data-model": model, "aria-label": `${label} ${model}` };
  return el("button", { ...identity, ...states }, label);
}
