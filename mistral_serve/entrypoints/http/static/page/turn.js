// One question with its answer, and the buttons below them.

import { retry } from "./asking.js";
import { chat, redraw, running, turnById, versionsOf } from "./chats.js";
import { edit } from "./composer.js";
import { copy, fromTemplate, setText } from "./dom.js";
import { drawFiles } from "./files.js";
import { drawAsWritten, drawMarkdown } from "./markdown.js";
import { notify } from "./notices.js";
import { curlFor } from "./request.js";
import { drawRecord } from "./table.js";

// Chunks often arrive together, so a shorter time says nothing of the model.
const MEASURABLE_MS = 500;

/** `step` shows an earlier or a later version in the place of a view. */
export function createTurn({ id, text }, step) {
  const view = fromTemplate("turn");
  view.querySelector(".question p").textContent = text;
  const actions = {
    earlier: (turn) => step(view, turn, -1),
    later: (turn) => step(view, turn, 1),
    copy: (turn, button) => copy(turn.answer.text.trim(), button),
    raw: (_, button) => {
      button.ariaPressed = button.ariaPressed !== "true";
      redraw();
    },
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
  if (part(".raw").ariaPressed === "true") drawAsWritten(part(".answer"), answer.text);
  else if (turn.options.schema) drawRecord(part(".answer"), answer);
  else drawMarkdown(part(".answer"), turn, busy);
  setText(part(".ending"), busy ? "" : endingOf(answer));
  part(".ending").classList.toggle("failed", answer.end === "failed");

  part(".raw").hidden = Boolean(turn.options.schema); // a table has its JSON below it
  const versions = versionsOf(turn);
  part(".versions").hidden = versions.length < 2;
  setText(part(".versions span"), `${versions.indexOf(turn) + 1} / ${versions.length}`);
  part(".earlier").ariaDisabled = turn === versions[0];
  part(".later").ariaDisabled = turn === versions.at(-1);
  part(".edit").ariaDisabled = part(".retry").ariaDisabled = running.has(chat.id);
  setText(part(".speed"), speedOf(answer));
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
  const rate = ((tokens - 1) * 1000) / writingMs;
  if (tokens > 1 && writingMs >= MEASURABLE_MS) figures.unshift(`${rate.toFixed(1)} tokens/s`);
  return figures.join(" · ");
}
