// The list of chats.

import { chat, deleteChat, isUnused, latestFirst, newChat, openChat, pathTo } from "./chats.js";
import { $, drawList, fromTemplate, notify, setText } from "./dom.js";
import { closeIfInTheWay } from "./panels.js";

export function drawSidebar() {
  const listed = latestFirst().filter((each) => each === chat || !isUnused(each));
  drawList($("chat-list"), listed, createRow, (row, each) => {
    const title = titleOf(each);
    setText(row.querySelector(".open"), title);
    row.querySelector(".open").ariaCurrent = each === chat;
    row.querySelector(".delete").ariaLabel = `Delete ${title}`;
    row.querySelector(".delete").hidden = isUnused(each);
  });
}

function titleOf(each) {
  const { text, files } = pathTo(each, each.last)[0] ?? each.draft;
  return (text.trim() || files[0]?.name || "Empty chat").slice(0, 80);
}

function createRow(each) {
  const row = fromTemplate("chat");
  row.querySelector(".open").onclick = () => {
    notify("");
    openChat(each.id);
    closeIfInTheWay($("chats"));
  };
  row.querySelector(".delete").onclick = () => {
    if (!confirm(`Delete “${titleOf(each)}” and its files?`)) return;
    notify("");
    deleteChat(each.id);
    $("chat-list").querySelector("[aria-current=true]").focus();
  };
  return row;
}

$("new-chat").onclick = () => {
  notify("");
  newChat();
  $("prompt").focus();
};
