// Attached files: taking them in, and showing them.

import { changed, chat as current, forgetUnusedFiles } from "./chats.js";
import { $, drawList, fromTemplate, notify } from "./dom.js";
import { loadFile, newId, saveFile } from "./storage.js";

// Far past what the server takes by default, and short of the longest string that a browser can make of it.
const MAX_BYTES = 256e6;
let refused;

export async function attach(files) {
  const chat = current;
  const mistakes = [];
  notify("");
  for (const file of [...files]) { // one by one, to keep their order
    try {
      const kept = await keep(file);
      chat.draft.files.push(kept);
      changed(chat);
    } catch (error) {
      mistakes.push(`${file.name} ${error instanceof DOMException ? "cannot be read" : error.message}.`);
    }
  }
  if (mistakes.length) notify(mistakes.join("\n"));
}

export function markRefused(file) {
  refused = file?.id;
}

export function drawFiles(list, files, { removable }) {
  const create = (file) => createFile(file, removable);
  drawList(list, files, create, (item, file) => item.classList.toggle("refused", file.id === refused));
}

async function keep(file) {
  const { name, type, size } = file;
  // A browser tells the type from the name. Where it cannot, as for HEIC on Windows, the server judges the content.
  if (!/^(image\/.*|application\/(pdf|octet-stream)|)$/.test(type)) throw new Error("is not a picture or a PDF");
  if (size > MAX_BYTES) throw new Error(`is too large, at ${sizeOf(file)}`);
  const bytes = await file.arrayBuffer();
  if (!size) throw new Error("is empty");
  const id = newId();
  await saveFile(id, bytes);
  return { id, name, type, size };
}

function createFile(file, removable) {
  const item = fromTemplate("file");
  item.title = item.querySelector("b").textContent = file.name;
  item.querySelector("small").textContent = sizeOf(file);
  const button = item.querySelector(".remove");
  Object.assign(button, { hidden: !removable, ariaLabel: `Remove ${file.name}`, onclick: () => remove(file) });
  // Its name stands in for a picture that the browser cannot show, such as a TIFF, or no longer has.
  if (file.type.startsWith("image/")) showPicture(item, file).catch(() => {});
  return item;
}

async function showPicture(item, file) {
  const picture = item.querySelector("img");
  await load(picture, file);
  item.querySelector(".document").hidden = true;
  picture.parentNode.hidden = false;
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
  if (file.id === refused) notify("");
  forgetUnusedFiles([file]);
  changed();
  $("attach").focus();
}

function sizeOf({ size }) {
  return size < 1e6 ? `${Math.ceil(size / 1e3)} kB` : `${(size / 1e6).toFixed(1)} MB`;
}

$("viewer").onclick = () => $("viewer").close();
