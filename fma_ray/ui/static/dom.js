// These helpers build and update elements. A string only ever becomes a text node or an attribute's
// value, and never HTML, so a model's name or a log cannot inject markup.

export const $ = (id) => document.getElementById(id);

/**
 * Create an element. `style` holds CSS properties. Attributes and children that are null or false
 * are left out.
 */
export function el(tag, { style = {}, ...attributes }, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (isGiven(value)) node.setAttribute(name, value);
  }
  for (const [name, value] of Object.entries(style)) node.style.setProperty(name, value);
  node.append(...children.flat().filter(isGiven));
  return node;
}

/** Make `parent` hold `children`, in place, so that focus, scrolling and selections survive. */
export function show(parent, ...children) {
  const wanted = children.flat().filter(isGiven);
  const present = [...parent.childNodes];
  wanted.forEach((child, index) => {
    const fresh = child instanceof Node ? child : new Text(child);
    if (index < present.length) update(present[index], fresh);
    else parent.append(fresh);
  });
  for (const extra of present.slice(wanted.length)) extra.remove();
}

/** Make `element` hold `text`, or hide it if there is none. */
export function showText(element, text) {
  show(element, text);
  element.hidden = !text;
}

/** Add to the end of `box`, and scroll there, unless the user has scrolled up to read. */
export function appendAndFollow(box, content) {
  const wasAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 20;
  box.append(content);
  box.normalize(); // One text is laid out much faster than thousands of pieces.
  if (wasAtEnd) box.scrollTop = box.scrollHeight;
}

/**
 * Whether a click should be ignored, because it ends a double click or its button is disabled.
 * Buttons use `aria-disabled`, since one that is `disabled` would lose the keyboard's focus.
 */
export const isIdleClick = ({ target, detail }) => detail > 1 || target.ariaDisabled === "true";

/** Give a `<select>` an option for each `{ name, label }`, and keep its selection. */
export function showChoices(select, choices) {
  const chosen = select.value;
  const present = [...select.options];
  const isCurrent = ({ name, label = name }, index) =>
    name === present[index].value && label === present[index].textContent;
  if (choices.length === present.length && choices.every(isCurrent)) return;
  const option = ({ name, label = name }) => new Option(label, name, false, name === chosen);
  select.replaceChildren(...choices.map(option));
}

/** Create the placeholder for a panel that has nothing to show. */
export const empty = (text) => el("p", { class: "empty" }, text);

/** Create that placeholder as the one row of a table. */
export const emptyRow = (text, columns) =>
  el("tr", { class: "no-rows" }, el("td", { colspan: columns }, empty(text)));

const isGiven = (value) => value !== null && value !== undefined && value !== false;

/** Change the node `old` to equal `fresh`, and replace it only where that is necessary. */
function update(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  // A focused button must not be reused for another model, or Enter would act on the wrong one.
  if (old.nodeName !== fresh.nodeName || old.dataset?.model !== fresh.dataset?.model) {
    old.replaceWith(fresh);
  } else if (old instanceof Text) {
    old.data = fresh.data;
  } else {
    for (const name of old.getAttributeNames()) {
      if (!fresh.hasAttribute(name)) old.removeAttribute(name);
    }
    for (const { name, value } of fresh.attributes) {
      // The page's content security policy forbids setting a style as an attribute.
      if (name === "style") old.style.cssText = value;
      else old.setAttribute(name, value);
    }
    show(old, [...fresh.childNodes]);
  }
}
