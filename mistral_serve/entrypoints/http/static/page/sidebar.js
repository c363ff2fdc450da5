// The list of chats.

import { changed, chat, deleteChat, isUnused, latestFirst, newChat, openChat, ownText, pathTo } from "./chats.js";
import { $, drawList, fromTemplate, setText } from "./dom.js";
import { noticeOf } from "./notices.js";
import { closeIfInTheWay } from "./panels.js";

const DAY = new Intl.DateTimeFormat([], { dateStyle: "medium" });
const TIME = new Intl.DateTimeFormat([], { timeStyle: "short" });

export function drawSidebar() {
  const listed = latestFirst().filter((each) => each === chat || !isUnused(each));
  drawList($("chat-list"), listed, createRow, (row, each) => {
    const title = titleOf(each);
    setText(row.querySelector(".open"), title);
    row.querySelector(".open").ariaCurrent = each === chat;
    setText(row.querySelector("time"), `${DAY.format(each.used)}, ${TIME.format(each.used)}`);
    row.querySelector("b").hidden = each === chat || !noticeOf(each).notSent;
    Object.assign(row.querySelector(".rename"), { ariaLabel: `Rename ${title}`, hidden: isUnused(each) });
    Object.assign(row.querySelector(".delete"), { ariaLabel: `Delete ${title}`, hidden: isUnused(each) });
  });
}

function titleOf(each) {
  const { text, files } = pathTo(each, each.last)[0] ?? each.draft;
  return each.title || (text.trim() || files[0]?.name || ownText(each) || "Empty chat").slice(0, 80);
}

function createRow(each) {
  const row = fromTemplate("chat");
  row.querySelector(".open").onclick = () => {
    openChat(each.id);
    closeIfInTheWay($("chats"));
  };
  row.querySelector(".rename").onclick = () => {
    const title = prompt("Name this chat", titleOf(each));
    if (title !== null) changed(Object.assign(each, { title: title.trim() }));
  };
  row.querySelector(".delete").onclick = () => {
    if (!confirm(`Delete “${titleOf(each)}” and its files?`)) return;
    deleteChat(each.id);
    $("chat-list").querySelector("[aria-current=true]").focus();
  };
  return row;
}

$("new-chat").onclick = () => {
  newChat();
  $("prompt").focus();
};
