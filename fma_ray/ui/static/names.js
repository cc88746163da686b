// This module draws models' names: each in its own colour, and so that similar ones stay apart.

import { el } from "./dom.js";

const HUES = [262, 165, 55, 315, 215, 125, 350, 290, 90, 190, 240];
// A shared beginning that is shorter than this is not worth leaving out.
const MIN_HEAD = 8;
const MAX_WORD = 6;

const hues = new Map();
let headLengths = new Map();

/** Give these models their colours, in order, and find where each name differs from the others. */
export function learnNames(names) {
  names.forEach(colour);
  const sorted = names.toSorted();
  headLengths = new Map(
    sorted.map((name, index) => {
      const neighbours = [sorted[index - 1], sorted[index + 1]];
      return [name, Math.max(...neighbours.map((other = "") => sharedHead(name, other)))];
    }),
  );
}

/** Return a model's colour as a style. The model keeps it for as long as the page is open. */
export function colour(model) {
  if (!hues.has(model)) hues.set(model, HUES[hues.size % HUES.length]);
  return { "--hue": hues.get(model) };
}

/** Draw a model's whole name after its colour. It wraps if it is long. */
export const fullName = (model, label = model) =>
  el("b", { class: "name", style: colour(model) }, label);

/** Draw a name on one line. Where it does not fit, the part that other names share is cut first. */
export function fittedName(model) {
  const length = headLengths.get(model) ?? 0;
  const parts = length >= MIN_HEAD ? [model.slice(0, length), model.slice(length)] : [model];
  return el("b", { class: "fitted" }, parts.map((part) => el("span", {}, part)));
}

/** Return the length of what `name` shares with `other`, up to the word in which they differ. */
function sharedHead(name, other) {
  let length = 0;
  while (length < name.length - 1 && name[length] === other[length]) length++;
  const word = name.slice(0, length).match(/[^-_/: ]*$/)[0];
  return length - [...word].slice(-MAX_WORD).join("").length;
}
