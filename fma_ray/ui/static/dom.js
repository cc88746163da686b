// Building and updating elements. Strings only ever become text nodes or attribute values.

export const $ = (id) => document.getElementById(id);

/** `style` holds CSS properties. Attributes and children that are null or false are left out. */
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

export function showChoices(select, names) {
  const chosen = select.value;
  if (names.length === select.length && names.every((n, i) => n === select[i].value)) return;
  select.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
}

export const empty = (text) => el("p", { class: "empty" }, text);

const isGiven = (value) => value !== null && value !== undefined && value !== false;

function update(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  // A button under the keyboard's focus must never come to mean another model.
  if (old.nodeName !== fresh.nodeName || old.dataset?.model !== fresh.dataset?.model) {
    old.replaceWith(fresh);
  } else if (old instanceof Text) {
    old.data = fresh.data;
  } else {
    for (const name of old.getAttributeNames()) {
      if (!fresh.hasAttribute(name)) old.removeAttribute(name);
    }
    for (const { name, value } of fresh.attributes) {
      // The page's policy forbids setting a style as an attribute.
      if (name === "style") old.style.cssText = value;
      else old.setAttribute(name, value);
    }
    show(old, [...fresh.childNodes]);
  }
}
