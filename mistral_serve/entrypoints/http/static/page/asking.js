// Asking the model: a turn is added to the chat, and its answer streams into it.
//
//   answer: { text, thoughts, confidence, tokens, waitedMs, writingMs, end, error }
//   `end` is the server's finish reason, or "failed". An answer that was stopped, by a reload too, has none.

import { streamChat } from "./api.js";
import { changed, chat as current, emptyDraft, grew, isBlank, running, turnById } from "./chats.js";
import { announce } from "./dom.js";
import { explain } from "./failures.js";
import { leaveOut, markRefused } from "./files.js";
import { notify } from "./notices.js";
import { readOptions, remedyForSample } from "./options.js";
import { requestFor, sourcesOf } from "./request.js";
import { newId } from "./storage.js";

const STREAMED = { stream: true, stream_options: { include_usage: true } };

export function sendDraft() {
  const chat = current;
  const { draft } = chat;
  const holds = () => isBlank(chat.draft);
  if (holds()) return notify("Type a message or attach a file, then send.", { holds });
  const turn = addTurn(draft, draft.replaces ? turnById(chat, draft.replaces).parent : chat.last);
  if (!turn) return;
  chat.draft = draft.before ?? emptyDraft();
  ask(chat, turn, { undo: () => giveBack(chat, draft), again: sendDraft });
}

export function retry(old) {
  const turn = addTurn(old, old.parent);
  if (turn) ask(current, turn, { undo: () => {}, again: () => retry(old) });
}

export function stop() {
  running.get(current.id)?.controller.abort();
}

/** Says so too. */
export function mustWait() {
  const { id } = current;
  if (running.has(id)) notify("Wait for this answer, or stop it.", { holds: () => running.has(id) });
  return running.has(id);
}

function addTurn({ text, files }, parent) {
  if (mustWait()) return;
  const options = readOptions();
  if (!options) return;
  const turn = { id: newId(), parent, text, files, options, answer: { text: "", thoughts: "", tokens: 0 } };
  current.turns.push(turn);
  return turn;
}

/** If it fails or is stopped before the model has written anything, the chat goes back to how it was. */
async function ask(chat, turn, { undo, again }) {
  const { answer } = turn;
  const shownBefore = chat.last;
  const controller = new AbortController();
  const stopped = new Promise((_, reject) => (controller.signal.onabort = reject));
  const tell = (message) => chat === current && announce(message);
  running.set(chat.id, { turn, controller });
  Object.assign(chat, { last: turn.id, used: Date.now() });
  notify("");
  tell("Answering");
  changed(chat);
  try {
    const request = await Promise.race([requestFor(chat, turn, STREAMED), stopped]); // waits for files to load
    await receive(request, answer, controller.signal, () => grew(chat));
    tell(answer.text);
  } catch (error) {
    const failure = controller.signal.aborted ? null : await explain(error, sourcesOf(chat, turn));
    if (answer.tokens || chat.turns.some((other) => other.parent === turn.id)) { // as from another tab
      if (failure) Object.assign(answer, { end: "failed", error: failure.message });
      return tell(failure?.message ?? "Stopped");
    }
    Object.assign(chat, { turns: chat.turns.filter((other) => other !== turn), last: shownBefore });
    undo();
    tell(failure ? "" : "Stopped");
    if (failure) report(chat, failure, again);
    changed(chat);
  } finally {
    running.delete(chat.id);
    grew(chat);
  }
}

/** A file that is to blame is in the box again, or else in an earlier message, where it would fail every question. */
function report(chat, { message, file, ...details }, again) {
  const say = (text, more) => notify(text, { ...details, ...more, notSent: true }, chat);
  markRefused(file);
  if (!file) return say(message, { remedy: details.aboutOption && remedyForSample(chat) });
  const isInBox = () => chat.draft.files.some(({ id }) => id === file.id);
  if (isInBox()) return say(`${message} Remove it, then try again.`, { holds: isInBox });
  const act = () => {
    leaveOut(file);
    again();
  };
  say(message, { remedy: { label: "Go on without this file", act } });
}

async function receive(request, answer, signal, show) {
  const sent = performance.now();
  for await (const { choices, usage } of streamChat(request, signal)) {
    const { delta, finish_reason, confidence } = choices[0] ?? {};
    if (delta?.content || delta?.reasoning_content) {
      answer.text += delta.content ?? "";
      answer.thoughts += delta.reasoning_content ?? "";
      answer.tokens += 1; // counted by chunks, until the last one brings the true number
      answer.waitedMs ??= performance.now() - sent;
    }
    // At every chunk, because the count includes the stop token, which has no text.
    if (answer.tokens) answer.writingMs = performance.now() - sent - answer.waitedMs;
    if (finish_reason) Object.assign(answer, { end: finish_reason, confidence });
    if (usage) answer.tokens = usage.completion_tokens;
    show();
  }
}

/** Puts a refused draft back in the box, ahead of whatever was typed there since. */
function giveBack(chat, draft) {
  const since = chat.draft;
  if (draft.replaces) {
    chat.draft = { ...draft, before: since };
  } else {
    const text = [draft.text, since.text].filter(Boolean).join("\n\n");
    chat.draft = { text, files: [...draft.files, ...since.files] };
  }
}

// Firefox cuts a page's connections before it leaves, which would be saved as a failure of the server.
addEventListener("beforeunload", () => running.forEach(({ controller }) => controller.abort()));
