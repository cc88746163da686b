// The box to try a prompt.

import { now, post } from "./api.js";
import { $, el, show } from "./dom.js";
import { seconds } from "./format.js";

const CONTINUATION_TOKENS = 64; // A model that only continues text seldom ends by itself.
let underWay = null;

export function takePrompts() {
  $("prompt").addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!underWay) $("prompt-form").requestSubmit();
  });
  $("prompt-form").addEventListener("submit", async (event) => {
    event.preventDefault();
    if (underWay) return underWay.abort();
    underWay = new AbortController();
    show($("send"), "Stop");
    await ask($("prompt-model").value, $("prompt").value, underWay.signal);
    show($("send"), "Send");
    underWay = null;
  });
}

async function ask(model, prompt, signal) {
  const box = $("reply");
  const began = now();
  let facts = [];
  const tell = (...more) => {
    facts = [...facts, ...more];
    show($("reply-facts"), facts.map((fact) => el("span", { class: "pill" }, fact)));
  };
  box.replaceChildren();
  show($("reply-facts"), el("span", { class: "pill queued" }, "waiting"));
  try {
    const response = await begin(model, prompt, signal, tell);
    for await (const { error, choices } of messages(response)) {
      if (error) throw new Error(error.message);
      const { delta, text, finish_reason: finish } = choices?.[0] ?? {};
      const piece = delta?.content || delta?.reasoning || text;
      if (piece && !box.firstChild) tell(`first token ${seconds(now() - began)}`);
      if (piece) box.append(piece);
      if (finish === "length") tell("cut at the token limit");
    }
  } catch (error) {
    if (signal.aborted) return tell("stopped");
    tell("failed");
    box.append(el("p", { class: "problem" }, error.message));
  }
}

async function begin(model, prompt, signal, tell) {
  try {
    const chat = { model, stream: true, messages: [{ role: "user", content: prompt }] };
    const response = await post("v1/chat/completions", chat, signal);
    tell(...howItStarted(response));
    return response;
  } catch (error) {
    // Neither vLLM nor the built-in engine has a code for this.
    if (!/^[^\n]*chat template/i.test(error.message)) throw error;
    // It was the refused request that woke the model.
    tell(...howItStarted(error), "no chat template: text continued");
    const text = { model, stream: true, prompt, max_tokens: CONTINUATION_TOKENS };
    return post("v1/completions", text, signal);
  }
}

function howItStarted({ headers }) {
  const [start, waitMs] = [headers.get("x-fma-start"), headers.get("x-fma-wait-ms")];
  if (start === "awake") return ["already awake"];
  return [`${start} start`, `waited ${seconds(waitMs / 1000)}`];
}

async function* messages(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      try {
        if (line.startsWith("data:")) yield JSON.parse(line.slice(5));
      } catch {
        // It is [DONE]; or an event that a dying engine cut in half, and the error follows.
      }
    }
  }
}
