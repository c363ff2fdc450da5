// Attached files: taking them in, and showing them.

import { changed, chat as current, forgetUnusedFiles, redraw } from "./chats.js";
import { $, drawList, fromTemplate, setText } from "./dom.js";
import { notify } from "./notices.js";
import { loadFile, newId, saveFile } from "./storage.js";

// Far past what the server takes by default, and short of the longest string that a browser can make of it.
const MAX_BYTES = 256e6;
const loading = new Set(); // of ids
let refused;

/** Of any kind, since the server judges by content. They are in the draft at once, so that Send cannot miss one. */
export function attach(files) {
  const mistakes = [];
  for (const file of files) {
    if (!file.size) mistakes.push(`${file.name} is empty.`);
    else if (file.size > MAX_BYTES) mistakes.push(`${file.name} is too large, at ${sizeOf(file)}.`);
    else take(current, file);
  }
  notify(mistakes.join("\n"));
  changed();
}

export function markRefused(file) {
  refused = file?.id;
}

/** It stays in its message, but is no longer sent. */
export function leaveOut({ id }) {
  for (const file of current.turns.flatMap((turn) => turn.files)) if (file.id === id) file.leftOut = true;
  changed();
}

export function drawFiles(list, files, { removable }) {
  const update = (item, file) => {
    item.classList.toggle("refused", file.id === refused && !file.leftOut);
    item.classList.toggle("left-out", Boolean(file.leftOut));
    const state = loading.has(file.id) ? "Loading…" : sizeOf(file);
    setText(item.querySelector("small"), file.leftOut ? "Left out" : state);
  };
  drawList(list, files, (file) => createFile(file, removable), update);
}

async function take(chat, file) {
  const { name, type, size } = file;
  const id = newId();
  chat.draft.files.push({ id, name, type, size });
  loading.add(id);
  try {
    await saveFile(id, file);
  } catch {
    const isInBox = () => chat.draft.files.some((each) => each.id === id);
    refused = id;
    notify(`${name} cannot be read. Remove it.`, { holds: isInBox }, chat);
  }
  loading.delete(id);
  redraw();
}

function createFile(file, removable) {
  const item = fromTemplate("file");
  item.title = item.querySelector("b").textContent = file.name;
  const button = item.querySelector(".remove");
  Object.assign(button, { hidden: !removable, ariaLabel: `Remove ${file.name}`, onclick: () => remove(file) });
  // Its name stands in for a picture that the browser cannot show, such as a TIFF, or no longer has.
  if (file.type.startsWith("image/")) showPicture(item, file).catch(() => {});
  return item;
}

async function showPicture(item, file) {
  const picture = item.querySelector("img");
  await load(picture, file);
  item.classList.add("shown");
  picture.parentNode.onclick = async () => {
    await load($("viewer").querySelector("img"), file);
    $("viewer").showModal();
  };
}

async function load(picture, file) {
  const src = URL.createObjectURL(await loadFile(file));
  await new Promise((onload, onerror) => Object.assign(picture, { onload, onerror, src, alt: file.name }))
    .finally(() => URL.revokeObjectURL(src));
}

function remove(file) {
  current.draft.files = current.draft.files.filter(({ id }) => id !== file.id);
  forgetUnusedFiles([file]);
  changed();
  $("attach").focus();
}

function sizeOf({ size }) {
  return size < 1e6 ? `${Math.ceil(size / 1e3)} kB` : `${(size / 1e6).toFixed(1)} MB`;
}

$("viewer").onclick = () => $("viewer").close();
