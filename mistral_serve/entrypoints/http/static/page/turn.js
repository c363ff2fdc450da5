// One question with its answer, and the buttons below them.

import { retry } from "./asking.js";
import { chat, running, showVersion, turnById, versionsOf } from "./chats.js";
import { edit } from "./composer.js";
import { copy, fromTemplate, notify, setText } from "./dom.js";
import { drawFiles } from "./files.js";
import { drawMarkdown } from "./markdown.js";
import { curlFor } from "./request.js";
import { drawRecord } from "./table.js";

export function createTurn({ id, text }) {
  const view = fromTemplate("turn");
  view.querySelector(".question p").textContent = text;
  const actions = {
    earlier: (turn) => step(turn, -1),
    later: (turn) => step(turn, 1),
    copy: (turn, button) => copy(turn.answer.text.trim(), button),
    edit,
    retry,
    curl: async (turn, button) => copy(await curlFor(chat, turn), button),
  };
  for (const [name, act] of Object.entries(actions)) {
    const button = view.querySelector(`.${name}`);
    button.onclick = async () => {
      try {
        await act(turnById(chat, id), button); // looked up now, since another tab may have saved a newer one
      } catch (error) {
        notify(error.message);
      }
    };
  }
  return view;
}

export function drawTurn(view, turn) {
  const part = (selector) => view.querySelector(selector);
  const { answer } = turn;
  const busy = running.get(chat.id)?.turn === turn;
  view.ariaBusy = busy;
  view.classList.toggle("being-edited", chat.draft.replaces === turn.id);
  drawFiles(part(".files"), turn.files, { removable: false });

  part(".thoughts").hidden = !answer.thoughts;
  setText(part(".thoughts summary"), busy && !answer.text ? "Thinking…" : "Thoughts");
  setText(part(".thoughts p"), answer.thoughts.trim());
  if (turn.options.schema) drawRecord(part(".answer"), answer);
  else drawMarkdown(part(".answer"), turn, busy);
  setText(part(".ending"), busy ? "" : endingOf(answer));
  part(".ending").classList.toggle("failed", answer.end === "failed");

  const versions = versionsOf(turn);
  part(".versions").hidden = versions.length < 2;
  setText(part(".versions span"), `${versions.indexOf(turn) + 1} / ${versions.length}`);
  part(".earlier").ariaDisabled = turn === versions[0];
  part(".later").ariaDisabled = turn === versions.at(-1);
  part(".edit").ariaDisabled = part(".retry").ariaDisabled = running.has(chat.id);
  setText(part(".speed"), speedOf(answer));
}

function step(turn, by) {
  const versions = versionsOf(turn);
  const next = versions[versions.indexOf(turn) + by];
  if (next) showVersion(next);
}

function endingOf({ end, error, text }) {
  if (!end) return "Stopped";
  if (end === "failed") return `The answer broke off. ${error}`;
  if (end === "length") return "Cut off at the token limit";
  return text.trim() ? "" : "The model gave an empty answer";
}

function speedOf({ tokens, waitedMs, writingMs }) {
  if (waitedMs === undefined) return "";
  const figures = [tokens === 1 ? "1 token" : `${tokens} tokens`, `first after ${(waitedMs / 1000).toFixed(2)} s`];
  if (tokens > 1 && writingMs > 0) figures.unshift(`${(((tokens - 1) * 1000) / writingMs).toFixed(1)} tokens/s`);
  return figures.join(" · ");
}
