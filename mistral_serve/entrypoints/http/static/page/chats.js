// The chats, and which one is open. Whoever alters a chat calls `changed`, or `grew` for an answer.
//
// A turn is a question with its answer. Turns form a tree: an edit or a retry adds a version beside the old turn, so
// neither destroys anything. `last` is the turn at which the conversation on screen ends.
//
//   chat:  { version, id, used, touched, options, draft, turns, last }, and perhaps { title, inherited, formerSchemas }
//   draft: { text, files }, and during an edit { replaces: a turn's id, before: the draft that was put aside }
//   turn:  { id, parent, text, files, options, answer }, where `options.schema` is JSON text or an object
//   file:  { id, name, type, size }, and perhaps { leftOut }
//
// This is a stored format. A field may be added if a chat without it still opens, and so does a page that ignores it.

import { merge } from "./merge.js";
import { forgetChat, forgetFile, keepTheRest, loadChats, newId, onSaveInOtherTab, saveChat } from "./storage.js";

const SAVE_EVERY_MS = 500;

const chats = new Map(loadChats().map((each) => [each.id, each]));
const unsaved = new Set();
const deleted = new Set();
const listeners = [];
let frame;

/** A chat's id -> the `turn` that is being answered in it, and the `controller` that stops that. */
export const running = new Map();
export let chat = chats.get(location.hash.slice(1)) ?? addChat({});

export const onChange = (listener) => listeners.push(listener);
export const redraw = () => listeners.forEach((listener) => listener());
export const isBlank = (draft) => !draft.text.trim() && !draft.files.length;
export const isUnused = (each) => !each.turns.length && isBlank(each.draft) && !each.title && !ownText(each);
export const turnById = (each, id) => each.turns.find((turn) => turn.id === id);
export const versionsOf = (turn) => chat.turns.filter((other) => other.parent === turn.parent);

export function emptyDraft() {
  return { text: "", files: [] };
}

/** Text that was typed into this chat's options, and may be nowhere else. */
export function ownText({ inherited, options, formerSchemas = [] }) {
  return inherited ? undefined : [options.system, options.schema, ...formerSchemas].find((text) => text?.trim());
}

export function latestFirst() {
  return [...chats.values()].sort((a, b) => b.used - a.used);
}

export function changed(each = chat) {
  each.touched = Date.now();
  saveSoon(each.id);
  redraw();
}

/** Tokens can come faster than a slow device draws. Drawn one by one, they would pile up ahead of a click on Stop. */
export function grew({ id }) {
  saveSoon(id);
  cancelAnimationFrame(frame);
  frame = requestAnimationFrame(redraw);
}

/** The turns from the first to this one. */
export function pathTo(each, id) {
  const path = [];
  for (let turn = turnById(each, id); turn; turn = turnById(each, turn.parent)) path.unshift(turn);
  return path;
}

/** Shows this version, and the newest of what followed it. */
export function showVersion({ id }) {
  chat.last = chat.turns.findLast((turn) => pathTo(chat, turn.id).some((earlier) => earlier.id === id)).id;
  changed();
}

export function openChat(id) {
  if (id !== chat.id && isUnused(chat)) {
    chats.delete(chat.id);
    forgetChat(chat.id);
  }
  chat = chats.get(id);
  history.replaceState(null, "", `#${id}`); // so that each tab reloads its own chat
  redraw();
}

/** The options carry over, so that one schema can be tried on many documents. */
export function newChat() {
  openChat(addChat({ ...chat.options }).id);
  changed();
}

export function deleteChat(id) {
  const files = chats.has(id) ? filesOf(chats.get(id)) : [];
  running.get(id)?.controller.abort();
  chats.delete(id);
  deleted.add(id);
  forgetUnusedFiles(files);
  forgetChat(id);
  keepTheRest();
  if (id === chat.id) newChat();
  else redraw();
}

export function forgetUnusedFiles(files) {
  const used = new Set([...chats.values()].flatMap(filesOf).map((file) => file.id));
  for (const { id } of files) if (!used.has(id)) forgetFile(id);
}

function filesOf({ turns, draft }) {
  return [...turns, draft, draft.before ?? emptyDraft()].flatMap((message) => message.files);
}

function addChat(options) {
  const added = { version: 1, id: newId(), used: Date.now(), options, draft: emptyDraft(), turns: [], last: null };
  chats.set(added.id, Object.assign(added, { inherited: true }));
  return added;
}

function saveSoon(id) {
  if (!unsaved.size) setTimeout(save, SAVE_EVERY_MS);
  unsaved.add(id);
}

function save() {
  for (const id of unsaved) if (chats.has(id)) saveChat(chats.get(id));
  unsaved.clear();
}

onSaveInOtherTab((id, saved, before) => {
  // The other tab cleared away what it took for an empty chat. It has not seen what we could not save yet.
  if (!saved && before && isUnused(before) && chats.has(id) && !isUnused(chats.get(id))) return saveSoon(id);
  // A tab that is answering goes on saving until it hears of the deletion.
  if (!saved || deleted.has(id)) return deleteChat(id);
  if (!chats.has(id)) chats.set(id, saved);
  else if (merge(chats.get(id), saved, running.get(id)?.turn)) saveSoon(id);
  redraw();
});
addEventListener("hashchange", () => {
  const id = location.hash.slice(1);
  openChat(chats.has(id) ? id : chat.id);
});
for (const act of [keepTheRest, save]) {
  addEventListener("pagehide", act);
  document.addEventListener("visibilitychange", act);
}
openChat(chat.id);
