// Asking the model: a turn is added to the chat, and its answer streams into it.
//
//   answer: { text, thoughts, confidence, tokens, waitedMs, writingMs, end, error }
//   `end` is the server's finish reason, or "failed". An answer that was stopped, by a reload too, has none.

import { streamChat } from "./api.js";
import { changed, chat as current, emptyDraft, grew, isBlank, running, turnById } from "./chats.js";
import { announce, notify } from "./dom.js";
import { explain } from "./failures.js";
import { markRefused } from "./files.js";
import { readOptions } from "./options.js";
import { requestFor, sourcesOf } from "./request.js";
import { newId } from "./storage.js";

export function sendDraft() {
  const chat = current;
  const { draft } = chat;
  if (isBlank(draft)) return notify("Type a message or attach a file, then send.");
  const turn = addTurn(draft, draft.replaces ? turnById(chat, draft.replaces).parent : chat.last);
  if (!turn) return;
  chat.draft = draft.before ?? emptyDraft();
  ask(chat, turn, () => giveBack(chat, draft));
}

export function retry(old) {
  const turn = addTurn(old, old.parent);
  if (turn) ask(current, turn, () => {});
}

export function stop() {
  running.get(current.id)?.controller.abort();
}

function addTurn({ text, files }, parent) {
  if (running.has(current.id)) return void notify("Wait for this answer, or stop it.");
  const options = readOptions();
  if (!options) return;
  const turn = { id: newId(), parent, text, files, options, answer: { text: "", thoughts: "", tokens: 0 } };
  current.turns.push(turn);
  return turn;
}

/** If it fails before the model has written anything, the chat goes back to how it was. */
async function ask(chat, turn, undo) {
  const { answer } = turn;
  const shownBefore = chat.last;
  const controller = new AbortController();
  running.set(chat.id, { turn, controller });
  Object.assign(chat, { last: turn.id, used: Date.now() });
  notify("");
  announce("Answering");
  changed(chat);
  try {
    await receive(await requestFor(chat, turn), answer, controller.signal, () => grew(chat));
    announce(answer.text);
  } catch (error) {
    if (controller.signal.aborted) return announce("Stopped");
    const { message, file } = await explain(error, sourcesOf(chat, turn));
    if (answer.tokens) {
      Object.assign(answer, { end: "failed", error: message });
      return announce(message);
    }
    Object.assign(chat, { turns: chat.turns.filter((other) => other !== turn), last: shownBefore });
    undo();
    markRefused(file);
    changed(chat);
    announce("");
    notify(message);
  } finally {
    running.delete(chat.id);
    grew(chat);
  }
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
