// The "Try a model" panel has a form that fits the kind of the chosen model, and sends it.

import { $, isIdleClick, show, showChoices } from "./dom.js";
import { KINDS } from "./kinds.js";
import { showReply, stopReply } from "./reply.js";

const FIELDS = ["prompt", "documents", "audio"];
let choicesByName = new Map();
let shownKind = { example: "" };

/** Return each model of a status as a choice, followed by its presets and its adapters. */
export function choicesInStatus({ models }) {
  return models.flatMap(({ name: model, kind, presets, adapters }) => [
    { name: model, model, kind },
    ...presets.map((name) => ({ name, model, kind, label: `${name} (preset of ${model})` })),
    ...adapters.map((name) => ({ name, model, kind, label: `${name} (adapter of ${model})` })),
  ]);
}

/** Return a choice for each entry of /v1/models. */
export function choicesInList({ data }) {
  return data.map(({ id, kind }) => ({ name: id, model: id, kind }));
}

export function showPromptChoices(choices) {
  choicesByName = new Map(choices.map((choice) => [choice.name, choice]));
  showChoices($("prompt-model"), choices);
  $("prompt-form").hidden = choices.length === 0 && !isBusy();
  $("no-model").hidden = !$("prompt-form").hidden;
  fitForm();
}

/** Send the form on Enter or Send. Stop is a button of its own, which no double click can hit. */
export function handlePrompts() {
  showChoices($("prompt-kind"), Object.keys(KINDS).map((name) => ({ name })));
  $("prompt-model").addEventListener("change", fitForm);
  $("prompt-kind").addEventListener("change", fitForm);
  $("prompt").addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!event.repeat) $("prompt-form").requestSubmit();
  });
  $("send").addEventListener("click", (event) => {
    if (isIdleClick(event)) event.preventDefault();
  });
  $("stop").addEventListener("click", stopReply);
  $("prompt-form").addEventListener("submit", (event) => {
    event.preventDefault();
    if (!isBusy()) submit();
  });
}

const isBusy = () => !$("stop").hidden;
const chosen = () => choicesByName.get($("prompt-model").value);

/** Show the fields for the chosen model's kind. If that is not known, the user chooses one. */
function fitForm() {
  const known = KINDS[chosen()?.kind];
  const kind = known ?? KINDS[$("prompt-kind").value];
  $("prompt-kind").hidden = Boolean(known);
  if (kind === shownKind) return;
  for (const field of FIELDS) {
    // A hidden field is disabled too, or the browser would require a value in it.
    $(`${field}-field`).hidden = $(field).disabled = !kind.fields.includes(field);
  }
  show($("prompt-label"), kind.label);
  if ($("prompt").value === shownKind.example) $("prompt").value = kind.example;
  shownKind = kind;
}

async function submit() {
  const { model, name } = chosen();
  const { run } = shownKind;
  const values = {
    model: name,
    prompt: $("prompt").value,
    documents: $("documents").value,
    audio: $("audio").files[0],
  };
  setBusy(true);
  await showReply(model, name, (reply) => run(values, reply));
  if (document.activeElement === $("stop")) $("send").focus();
  setBusy(false);
}

function setBusy(busy) {
  $("stop").hidden = !busy;
  $("send").ariaDisabled = busy ? "true" : null;
}
