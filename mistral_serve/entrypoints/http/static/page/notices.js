// What went wrong, above the message box. A notice belongs to its chat, and goes once it is no longer true.

import { chat, redraw } from "./chats.js";
import { $, setText } from "./dom.js";

const notices = new Map(); // a chat's id -> { message, holds, remedy: { label, act }, aboutOption, notSent }

export function notify(message, details = {}, about = chat) {
  notices.set(about.id, { message, ...details });
  redraw();
}

export function noticeOf({ id }) {
  const notice = notices.get(id);
  if (notice?.holds && !notice.holds()) notices.delete(id);
  return notices.get(id) ?? { message: "" };
}

export function drawNotice() {
  const { message, remedy } = noticeOf(chat);
  setText($("notice"), message);
  setText($("remedy"), remedy?.label ?? "");
  $("remedy").hidden = !remedy;
}

$("remedy").onclick = () => {
  const { remedy } = noticeOf(chat);
  notify("");
  $("prompt").focus();
  remedy.act();
};
