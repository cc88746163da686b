// The box to try a prompt.

import { post } from "./api.js";
import { $, el, show } from "./dom.js";
import { seconds } from "./format.js";

const MAX_TOKENS = 256;
const STARTS = { awake: "already awake", hot: "hot start", warm: "warm start", cold: "cold start" };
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
  const [box, began] = [$("reply"), performance.now()];
  let facts = [];
  const tell = (...more) => {
    facts = [...facts, ...more];
    show($("reply-facts"), facts.map((fact) => el("span", { class: "pill" }, fact)));
  };
  box.replaceChildren();
  show($("reply-facts"), el("span", { class: "pill queued" }, "waiting"));
  try {
    const [response, ...remarks] = await begin(model, prompt, signal);
    const [start, waitMs] = ["start", "wait-ms"].map((h) => response.headers.get(`x-fma-${h}`));
    tell(STARTS[start] ?? start, `waited ${seconds(waitMs / 1000)}`, ...remarks);
    for await (const { error, choices } of messages(response)) {
      if (error) throw new Error(error.message);
      const { delta, text, finish_reason: finish } = choices?.[0] ?? {};
      const piece = delta?.content || delta?.reasoning || text;
      if (piece && !box.firstChild) tell(`first token ${seconds((performance.now() - began) / 1000)}`);
      if (piece) box.append(piece);
      if (finish === "length") tell("cut at the token limit");
    }
  } catch (error) {
    if (signal.aborted) return tell("stopped");
    tell("failed");
    box.append(el("p", { class: "problem" }, error.message));
  }
}

/** Return the response, and any remarks on it. */
async function begin(model, prompt, signal) {
  const common = { model, stream: true, max_tokens: MAX_TOKENS };
  try {
    const chat = { ...common, messages: [{ role: "user", content: prompt }] };
    return [await post("v1/chat/completions", chat, signal)];
  } catch (error) {
    // Neither vLLM nor the built-in engine has a code for this.
    if (!/^[^\n]*chat template/i.test(error.message)) throw error;
    const response = await post("v1/completions", { ...common, prompt }, signal);
    return [response, "no chat template: text continued"];
  }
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
