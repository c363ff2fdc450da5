// The box in which a message is written or edited.

import { mustWait, sendDraft, stop } from "./asking.js";
import { changed, chat, forgetUnusedFiles, running } from "./chats.js";
import { $ } from "./dom.js";
import { drawFiles } from "./files.js";
import { notify } from "./notices.js";

const prompt = $("prompt");
const touch = matchMedia("(pointer: coarse)");

export function drawComposer() {
  const { text, files, replaces } = chat.draft;
  if (prompt.value !== text) {
    prompt.value = text;
    fitHeight();
  }
  drawFiles($("draft-files"), files, { removable: true });
  $("editing").hidden = !replaces;
  const busy = running.has(chat.id);
  if (!busy && document.activeElement === $("stop")) $(touch.matches ? "send" : "prompt").focus();
  $("stop").hidden = !busy;
  $("send").ariaDisabled = busy; // not `disabled`, which would drop the focus
}

export function edit({ id, text, files }) {
  if (mustWait()) return;
  if (chat.draft.replaces === id) return prompt.focus();
  if (chat.draft.replaces) return notify("Send or cancel the edit that is in the box first.");
  chat.draft = { text, files: [...files], replaces: id, before: chat.draft };
  changed();
  prompt.focus();
}

function cancelEdit() {
  const { files, before } = chat.draft;
  chat.draft = before;
  forgetUnusedFiles(files);
  notify("");
  changed();
  prompt.focus();
}

function fitHeight() {
  prompt.style.height = "auto";
  prompt.style.height = `${prompt.scrollHeight}px`;
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  sendDraft();
};
prompt.oninput = () => {
  chat.draft.text = prompt.value;
  fitHeight();
  changed();
};
prompt.onkeydown = (event) => {
  // Enter also confirms a word in an input method, which Safari tells only by the key code.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
  if (touch.matches && !event.ctrlKey && !event.metaKey) return; // a phone has no other way to a new line
  event.preventDefault();
  if (!event.repeat) sendDraft();
};
$("stop").onclick = stop;
$("cancel-edit").onclick = cancelEdit;
addEventListener("resize", fitHeight);
