// This module shows the reply in the prompt box: who gave it, how long it took, and its content.

import { $, appendAndFollow, el, show } from "./dom.js";
import { milliseconds } from "./format.js";
import { fullName } from "./names.js";
import { openRequest } from "./requests.js";

let current = null;

/** Stop the reply that is shown, and empty the box. */
export function forgetReply() {
  current?.stop();
  current = null;
  show($("response-facts"));
  $("response").replaceChildren();
}

/** Empty the box if its request failed only because the server was away or locked. */
export function forgetTemporaryFailure() {
  if (current?.isTemporaryFailure) forgetReply();
}

export const stopReply = () => current?.stop();

/** Show the reply that `run` fills, from `name`, which is `model` or a variant of it. */
export async function showReply(model, name, run) {
  forgetReply();
  current = new Reply(model, name);
  await current.fill(run);
}

$("response-facts").addEventListener("click", ({ target }) => {
  if (target.dataset.request) openRequest(target.dataset.request);
});

/** The reply to one prompt. */
class Reply {
  isTemporaryFailure = false;
  #controller = new AbortController();
  #beganMs = performance.now();
  #model;
  #name;
  #facts = [];
  #comment = "waiting"; // What is going on, while the stream has no tokens.
  #headers = new Map();
  #firstHeaders = null; // A second attempt finds the engine awake, so these tell how it started.
  #hasContent = false;
  #isDone = false;

  constructor(model, name) {
    this.#model = model;
    this.#name = name;
  }

  get signal() {
    return this.#controller.signal;
  }

  stop() {
    this.#controller.abort();
  }

  async fill(run) {
    this.#draw();
    try {
      await run(this);
      if (!this.#hasContent) this.#facts.push("empty answer");
      this.#facts.push(`total ${this.#elapsed()}`);
    } catch (error) {
      this.#facts.push(this.signal.aborted ? "stopped" : "failed");
      if (!this.signal.aborted) {
        this.isTemporaryFailure = error.isTemporary && !this.#hasContent;
        this.append(el("p", { class: "problem", role: "alert" }, error.message));
      }
    }
    this.#isDone = true;
    this.#showComment(null);
  }

  readHeaders(headers) {
    this.#headers = new Map(headers);
    this.#firstHeaders ??= this.#headers;
    this.#showComment(null);
  }

  /** Take a comment of the stream: the final value of a header, or why no tokens come. */
  readComment(comment) {
    const [, name, value] = comment.match(/^(x-fma-[\w-]+): (.*)/) ?? [];
    if (name) this.#headers.set(name, value);
    // Until the final values come, the headers of a stream that waits are only a forecast.
    if (comment.startsWith("waiting")) this.#headers.delete("x-fma-start");
    this.#showComment(name ? null : comment);
  }

  addFact(fact) {
    this.#facts.push(fact);
    this.#draw();
  }

  appendTokens(text) {
    if (!this.#hasContent) this.#facts.push(`first token ${this.#elapsed()}`);
    if (!this.#hasContent || this.#comment) this.#showComment(null);
    this.append(text);
  }

  append(content) {
    if (content === "") return;
    this.#hasContent = true;
    if (this === current) appendAndFollow($("response"), content);
  }

  #startFacts() {
    const start = this.#firstHeaders?.get("x-fma-start");
    if (!start) return [];
    if (start === "awake") return ["already awake"];
    return [`${start} start`, `waited ${milliseconds(this.#firstHeaders.get("x-fma-wait-ms"))}`];
  }

  #showComment(comment) {
    this.#comment = comment;
    this.#draw();
  }

  #elapsed() {
    return milliseconds(performance.now() - this.#beganMs);
  }

  #draw() {
    if (this !== current) return;
    const id = this.#isDone && this.#headers.get("x-request-id");
    show(
      $("response-facts"),
      fullName(this.#model, this.#name),
      [...this.#startFacts(), ...this.#facts].map((fact) => el("span", { class: "pill" }, fact)),
      this.#comment ? el("span", { class: "comment" }, this.#comment) : null,
      id && el("button", { class: "link admin", "data-request": id }, "See its record"),
    );
  }
}
