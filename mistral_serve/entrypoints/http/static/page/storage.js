// What the browser keeps. Chats go to localStorage, which can still be written as the page closes.
// Files are too large for that, and go to IndexedDB.

import { notify } from "./dom.js";

// Servers behind one proxy share an origin, and differ only by their prefix.
export const HOME = `mistral-serve:${new URL(".", document.baseURI).pathname}`;
const CHAT = `${HOME}:chat:`;
const WARN_EVERY_MS = 60000;

const contents = new Map(); // a file's id -> the promise of its bytes
let database;
let warnedAt = -Infinity;

export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

export function loadChats() {
  try {
    return Object.entries(localStorage).filter(([key]) => key.startsWith(CHAT)).map(([, text]) => JSON.parse(text));
  } catch {
    return []; // the first attempt to save will say so
  }
}

export function saveChat(chat) {
  try {
    localStorage.setItem(CHAT + chat.id, JSON.stringify(chat));
  } catch {
    warnNotKept();
  }
}

export function forgetChat(id) {
  try {
    localStorage.removeItem(CHAT + id);
  } catch {} // then it was never stored
}

/** The listener gets the chat's id, and the chat unless it was deleted. */
export function onSaveInOtherTab(listener) {
  addEventListener("storage", ({ key, newValue }) => {
    if (key?.startsWith(CHAT)) listener(key.slice(CHAT.length), JSON.parse(newValue));
  });
}

export async function saveFile(id, bytes) {
  contents.set(id, bytes);
  await transact("readwrite", (files) => files.put(bytes, id)).catch(warnNotKept);
}

/** As a Blob. */
export async function loadFile({ id, name, type }) {
  if (!contents.has(id)) contents.set(id, transact("readonly", (files) => files.get(id)).catch(() => undefined));
  const bytes = await contents.get(id);
  if (!bytes) throw new Error(`This browser no longer has ${name}. Edit its message, and attach it again.`);
  return new Blob([bytes], { type });
}

export function forgetFile(id) {
  contents.delete(id);
  transact("readwrite", (files) => files.delete(id)).catch(() => {}); // then it was never stored
}

/** Not at every failed save, or it would hide all other notices. */
function warnNotKept() {
  if (performance.now() - warnedAt < WARN_EVERY_MS) return;
  warnedAt = performance.now();
  notify("This browser's storage is full or off, so a reload would lose this chat. Delete older chats to make room.");
}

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
