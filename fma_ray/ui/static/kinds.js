// This module has what the prompt box asks of each kind of model, and how it shows the answer.

import { failToReach, post } from "./api.js";
import { el } from "./dom.js";
import { percent, plural } from "./format.js";

// A model that only continues text seldom stops by itself, so it gets a limit.
const CONTINUATION_TOKENS = 64;
const SHOWN_VALUES = 16;
const SHOWN_CHARACTERS = 2000;

/**
 * For each kind: the `fields` of the form that it needs, the `label` and the `example` for its
 * text, and `run`. That gets the form's values and a Reply, and fills the reply.
 */
export const KINDS = {
  generate: {
    fields: ["prompt"],
    label: "Prompt",
    example: "What is the capital of France?",
    run: generate,
  },
  embed: {
    fields: ["prompt"],
    label: "Text to embed",
    example: "Paris is the capital of France.",
    run: embed,
  },
  rerank: {
    fields: ["prompt", "documents"],
    label: "Query",
    example: "What is the capital of France?",
    run: rerank,
  },
  classify: {
    fields: ["prompt"],
    label: "Text to classify",
    example: "The food was wonderful.",
    run: classify,
  },
  transcribe: { fields: ["audio"], label: "", example: "", run: transcribe },
};

/** Stream a chat response, or a text completion if the model has no chat template. */
async function generate({ model, prompt }, reply) {
  try {
    const messages = [{ role: "user", content: prompt }];
    await stream("v1/chat/completions", { model, messages }, reply);
  } catch (error) {
    // Neither vLLM nor the built-in engine has an error code for a missing template.
    if (!/^[^\n]*chat template/i.test(error.message)) throw error;
    reply.addFact("no chat template: text continued");
    await stream("v1/completions", { model, prompt, max_tokens: CONTINUATION_TOKENS }, reply);
  }
}

async function embed({ model, prompt }, reply) {
  const body = { model, input: prompt };
  const embedding = await ask("v1/embeddings", body, reply, ({ data }) => data?.[0]?.embedding);
  const values = embedding.slice(0, SHOWN_VALUES).map((value) => value.toFixed(4));
  reply.addFact(plural(embedding.length, "dimension"));
  reply.append(`[${values.join(", ")}${embedding.length > SHOWN_VALUES ? ", …" : ""}]`);
}

async function rerank({ model, prompt, documents: text }, reply) {
  const documents = text.split("\n").filter((line) => line.trim());
  const body = { model, query: prompt, documents };
  const results = await ask("v1/rerank", body, reply, (answer) => answer.results);
  for (const { index, relevance_score: score } of results) {
    reply.append(scored(score.toFixed(3), documents[index]));
  }
}

async function classify({ model, prompt }, reply) {
  const body = { model, input: prompt };
  const { label, probs } = await ask("classify", body, reply, ({ data }) => data?.[0]);
  const best = Math.max(...probs);
  reply.addFact(plural(probs.length, "label"));
  reply.append(scored(percent(best), label ?? `Label ${probs.indexOf(best)}`));
}

async function transcribe({ model, audio }, reply) {
  const form = new FormData();
  form.append("model", model);
  form.append("file", audio);
  reply.append(await ask("v1/audio/transcriptions", form, reply, ({ text }) => text));
}

const scored = (score, text) => el("p", { class: "scored" }, el("b", {}, score), " ", text);

async function send(route, body, reply) {
  try {
    const response = await post(route, body, { signal: reply.signal });
    reply.readHeaders(response.headers);
    return response;
  } catch (error) {
    if (error.headers) reply.readHeaders(error.headers);
    throw error;
  }
}

/** Return the part of the answer that `pick` finds. A user's own server may answer in any shape. */
async function ask(route, body, reply, pick) {
  const text = await (await send(route, body, reply)).text().catch(failToReach);
  const part = pick(parseObject(text));
  if (part !== undefined) return part;
  const start = text.slice(0, SHOWN_CHARACTERS);
  throw new Error(`The answer is not what /${route} should give: ${start}`);
}

async function stream(route, body, reply) {
  const response = await send(route, { ...body, stream: true }, reply);
  for await (const lines of lineBatches(response)) {
    // Each append lays the answer out again, so the tokens that arrive together are added together.
    const events = lines.filter((line) => line.startsWith("data:")).map(parseEvent);
    const comments = lines.filter((line) => line.startsWith(":"));
    for (const comment of comments) reply.readComment(comment.slice(1).trim());
    const text = events.map((event) => event.text).join("");
    if (text) reply.appendTokens(text);
    if (events.some(({ isCut }) => isCut)) reply.addFact("cut at the token limit");
    const failure = events.find(({ error }) => error);
    if (failure) throw new Error(failure.error.message);
  }
}

function parseEvent(line) {
  // [DONE] is no object. Nor is an event that a dying engine cut in half, which an error follows.
  const { error, choices } = parseObject(line.slice("data:".length));
  const { delta, text, finish_reason: finish } = choices?.[0] ?? {};
  return { error, text: delta?.content || delta?.reasoning || text, isCut: finish === "length" };
}

function parseObject(text) {
  try {
    return JSON.parse(text) ?? {};
  } catch {
    return {};
  }
}

/** Yield the whole lines that each chunk of a response completes. */
async function* lineBatches(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { done, value } = await reader.read().catch(failToReach);
    if (done) return;
    const complete = (rest + value).split("\n");
    rest = complete.pop();
    yield complete;
  }
}
