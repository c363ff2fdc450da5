// An answer as Markdown. The server makes the HTML. Text that it has not formatted yet shows at once as plain text,
// so neither a slow server nor a missing one hides a word.

import { call } from "./api.js";
import { redraw } from "./chats.js";
import { model } from "./connection.js";
import { copy, element, fromTemplate, setText } from "./dom.js";

const PAUSE_MS = 300;
const MARKUP = /[\n*_`~|#>)]/;

const states = new Map(); // a turn's id -> the `html` of the first `length` characters of its answer
const drawn = new WeakMap(); // a view -> the HTML that it shows, or null for the text as it was written

export function drawMarkdown(view, { id, answer }, busy) {
  if (!states.has(id)) states.set(id, { html: "", length: 0 });
  const state = states.get(id);
  if (drawn.get(view) !== state.html) {
    drawn.set(view, state.html);
    setHtml(view, state.html);
  }
  const text = answer.text.trim();
  const rest = text.slice(state.length);
  setText(view.querySelector(".unformatted"), rest);
  const wanted = busy ? MARKUP.test(rest) : rest;
  if (wanted && !state.asking && !state.tooLong && state.failedOn !== model) format(state, text);
}

export function drawAsWritten(view, text) {
  if (drawn.get(view) !== null) view.replaceChildren(element("div", { className: "unformatted written" }));
  drawn.set(view, null);
  setText(view.firstChild, text);
}

export function codeBlock(text) {
  const block = fromTemplate("code");
  block.querySelector("pre").textContent = text;
  const button = block.querySelector("button");
  button.onclick = () => copy(block.querySelector("pre").textContent, button);
  return block;
}

/** A table scrolls by itself, so that it never widens the page. */
export const scrolling = (table) => element("div", { className: "wide-table", tabIndex: 0 }, table);

async function format(state, text) {
  state.asking = true;
  try {
    const { html } = await (await call("page/markdown", { method: "POST", body: text })).json();
    Object.assign(state, { html, length: text.length });
    redraw();
  } catch (error) {
    state.tooLong = error.param === "body";
    state.failedOn = model; // it stays plain until the server answers again
  }
  // A long answer costs the server more, so it asks less often.
  await new Promise((resolve) => setTimeout(resolve, PAUSE_MS + text.length / 20));
  state.asking = false;
  redraw();
}

function setHtml(view, html) {
  view.innerHTML = html; // the server has escaped every tag that the model wrote
  for (const pre of view.querySelectorAll("pre")) pre.replaceWith(codeBlock(pre.textContent.replace(/\n$/, "")));
  for (const table of view.querySelectorAll("table")) table.replaceWith(scrolling(table.cloneNode(true)));
  const lastBlock = [...view.querySelectorAll("p, pre, td, h1, h2, h3, h4, h5, h6")].at(-1) ?? view;
  lastBlock.append(element("span", { className: "unformatted" }));
}
