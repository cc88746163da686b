// The "Try a prompt" panel streams a model's response, and shows how long that took to start.

import { now, post } from "./api.js";
import { $, el, show, showChoices } from "./dom.js";
import { seconds } from "./format.js";

// A model that only continues text seldom stops by itself, so it gets a limit.
const CONTINUATION_TOKENS = 64;
let activeRequest = null; // The AbortController of the request in flight.

/** Offer each model that may generate text, followed by its presets and its adapters. */
export function showPromptChoices({ models }) {
  const chatModels = models.filter(({ kind }) => kind === null || kind === "generate");
  const choices = chatModels.flatMap(({ name: model, presets, adapters }) => [
    { name: model },
    ...presets.map((name) => ({ name, label: `${name} (preset of ${model})` })),
    ...adapters.map((name) => ({ name, label: `${name} (adapter of ${model})` })),
  ]);
  showChoices($("prompt-model"), choices);
  const isEmpty = choices.length === 0 && !activeRequest;
  $("prompt-model").hidden = $("prompt-form").hidden = isEmpty;
  $("no-chat-model").hidden = !isEmpty;
}

/** Send the prompt on Enter or Send. While a request is in flight, the button stops it. */
export function handlePrompts() {
  $("prompt").addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!activeRequest) $("prompt-form").requestSubmit();
  });
  $("prompt-form").addEventListener("submit", async (event) => {
    event.preventDefault();
    if (activeRequest) return activeRequest.abort();
    activeRequest = new AbortController();
    show($("send"), "Stop");
    await ask($("prompt-model").value, $("prompt").value, activeRequest.signal);
    show($("send"), "Send");
    activeRequest = null;
  });
}

async function ask(model, prompt, signal) {
  const box = $("response");
  const began = now();
  let facts = [];
  const addFacts = (...more) => {
    facts = [...facts, ...more];
    show($("response-facts"), facts.map((fact) => el("span", { class: "pill" }, fact)));
  };
  box.replaceChildren();
  show($("response-facts"), el("span", { class: "pill queued" }, "waiting"));
  try {
    const response = await startRequest(model, prompt, signal, addFacts);
    for await (const { error, choices } of serverSentEvents(response)) {
      if (error) throw new Error(error.message);
      const { delta, text, finish_reason: finish } = choices?.[0] ?? {};
      const piece = delta?.content || delta?.reasoning || text;
      if (piece && !box.firstChild) addFacts(`first token ${seconds(now() - began)}`);
      if (piece) box.append(piece);
      if (finish === "length") addFacts("cut at the token limit");
    }
  } catch (error) {
    if (signal.aborted) return addFacts("stopped");
    addFacts("failed");
    box.append(el("p", { class: "problem" }, error.message));
  }
}

/** Start a chat request, or a text completion if the model has no chat template. */
async function startRequest(model, prompt, signal, addFacts) {
  try {
    const chat = { model, stream: true, messages: [{ role: "user", content: prompt }] };
    const response = await post("v1/chat/completions", chat, signal);
    addFacts(...startFacts(response));
    return response;
  } catch (error) {
    // Neither vLLM nor the built-in engine has an error code for a missing template.
    if (!/^[^\n]*chat template/i.test(error.message)) throw error;
    // The refused request woke the model, so its headers have the wait.
    addFacts(...startFacts(error), "no chat template: text continued");
    const text = { model, stream: true, prompt, max_tokens: CONTINUATION_TOKENS };
    return post("v1/completions", text, signal);
  }
}

function startFacts({ headers }) {
  const start = headers.get("x-fma-start");
  const waitMs = headers.get("x-fma-wait-ms");
  if (start === "awake") return ["already awake"];
  return [`${start} start`, `waited ${seconds(waitMs / 1000)}`];
}

/** Yield the JSON of each server-sent event in `response`. */
async function* serverSentEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const lines = (rest + chunk.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      try {
        if (line.startsWith("data:")) yield JSON.parse(line.slice(5));
      } catch {
        // The line is [DONE], or an event that a dying engine cut in half. An error follows that.
      }
    }
  }
}
