// What the browser keeps. Chats go to localStorage, which can still be written as the page closes.
// Files are too large for that, and go to IndexedDB.

import { $, setText } from "./dom.js";

// Servers behind one proxy share an origin, and differ only by their prefix.
export const HOME = `mistral-serve:${new URL(".", document.baseURI).pathname}`;
const CHAT = `${HOME}:chat:`;
const WARNING = "This browser's storage is full or off, so a reload would lose work. Delete older chats to make room.";

const contents = new Map(); // a file's id -> the promise of its bytes
const unkept = new Map(); // the id of a chat or a file that could not be written -> how to write it
let database;

export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

export function loadChats() {
  try {
    return Object.entries(localStorage).filter(([key]) => key.startsWith(CHAT)).map(([, text]) => JSON.parse(text));
  } catch {
    return []; // the first attempt to save will say so
  }
}

export function saveChat(chat) {
  keep(chat.id, () => localStorage.setItem(CHAT + chat.id, JSON.stringify(chat)));
}

export function forgetChat(id) {
  unkept.delete(id);
  try {
    localStorage.removeItem(CHAT + id);
  } catch {} // then it was never stored
}

/** The listener gets the chat's id, the chat unless it was deleted, and the chat as it was stored before. */
export function onSaveInOtherTab(listener) {
  addEventListener("storage", ({ key, newValue, oldValue }) => {
    if (key?.startsWith(CHAT)) listener(key.slice(CHAT.length), JSON.parse(newValue), JSON.parse(oldValue));
  });
}

/** From the start, `loadFile` gives it or waits for it. */
export async function saveFile(id, file) {
  const reading = file.arrayBuffer();
  contents.set(id, reading);
  const bytes = await reading;
  await keep(id, () => contents.has(id) && transact("readwrite", (files) => files.put(bytes, id)));
}

/** As a Blob. An error has the `file`. */
export async function loadFile(file) {
  if (!contents.has(file.id)) contents.set(file.id, transact("readonly", (files) => files.get(file.id)));
  const bytes = await contents.get(file.id).catch(() => undefined);
  if (bytes) return new Blob([bytes], { type: file.type });
  contents.delete(file.id); // another tab may still be saving it
  throw Object.assign(new Error(`${file.name}: this browser could not read or keep it.`), { file });
}

export function forgetFile(id) {
  contents.delete(id);
  unkept.delete(id);
  transact("readwrite", (files) => files.delete(id)).catch(() => {}); // then it was never stored
}

/** Tries again what could not be written. */
export function keepTheRest() {
  for (const [id, write] of unkept) keep(id, write);
  warn();
}

async function keep(id, write) {
  try {
    await write();
    unkept.delete(id);
  } catch {
    unkept.set(id, write);
  }
  warn();
}

const warn = () => setText($("unsaved"), unkept.size ? WARNING : "");

async function transact(mode, act) {
  database ??= new Promise((resolve, reject) => {
    const opening = indexedDB.open(HOME, 1);
    opening.onupgradeneeded = () => opening.result.createObjectStore("files");
    opening.onsuccess = () => resolve(opening.result);
    opening.onerror = () => reject(opening.error);
  });
  const transaction = (await database).transaction("files", mode);
  const request = act(transaction.objectStore("files"));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}
