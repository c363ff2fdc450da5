// Small helpers for the document. Text reaches it as text nodes; only markdown.js sets HTML.

export const $ = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const fromTemplate = (name) => document.importNode($(`${name}-template`).content.firstElementChild, true);

export const capitalized = (text) => text[0].toUpperCase() + text.slice(1);

/** Leaves equal text alone, so that a selection in it lasts and a screen reader does not repeat it. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Gives `list` one child for each item, by its `id`. Those that are there already stay, with their focus and state. */
export function drawList(list, items, create, update) {
  const ids = new Set(items.map((item) => item.id));
  for (const child of [...list.children]) if (!ids.has(child.dataset.id)) child.remove();
  const existing = new Map([...list.children].map((child) => [child.dataset.id, child]));
  items.forEach((item, index) => {
    const child = existing.get(item.id) ?? create(item);
    child.dataset.id = item.id;
    if (list.children[index] !== child) list.insertBefore(child, list.children[index] ?? null);
    update(child, item);
  });
}

/** Tells a screen reader alone. */
export const announce = (message) => ($("announcer").textContent = message);

export async function copy(text, button) {
  if (navigator.clipboard) {
    await navigator.clipboard.writeText(text);
  } else { // over plain HTTP to another machine, browsers offer only the old way
    const area = document.body.appendChild(element("textarea", { value: text, className: "unseen" }));
    area.select();
    document.execCommand("copy");
    area.remove();
    button.focus();
  }
  announce("Copied");
  const icon = button.querySelector("use").href;
  button.dataset.icon ??= icon.baseVal;
  icon.baseVal = "#icon-check";
  setTimeout(() => (icon.baseVal = button.dataset.icon), 1500);
}
