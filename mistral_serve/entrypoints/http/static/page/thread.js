// The conversation on screen. It follows a growing answer, unless the reader has scrolled up.

import { chat, pathTo, running, showVersion, versionsOf } from "./chats.js";
import { $, drawList } from "./dom.js";
import { createTurn, drawTurn } from "./turn.js";

const NEAR_END_PX = 24;
const scroller = $("scroller");
let following = true;
let lastTop = 0;
let shown = {};

export function drawThread() {
  const turns = pathTo(chat, chat.last);
  if (scroller.scrollTop !== lastTop) noteScroll(); // its event comes only with the next frame
  const asked = running.get(chat.id)?.turn;
  if (chat !== shown.chat || (asked && asked !== shown.asked)) following = true;
  shown = { chat, asked };
  const focused = document.activeElement;
  const place = [...$("thread").children].indexOf(focused.closest(".turn"));
  $("welcome").hidden = turns.length > 0;
  drawList($("thread"), turns, (turn) => createTurn(turn, step), drawTurn);
  // Another version has taken the place of the turn that had the focus.
  if (place >= 0 && !focused.isConnected) {
    const successor = $("thread").children[place]?.querySelector(`.foot [class="${focused.className}"]`);
    (successor ?? scroller).focus({ preventScroll: true });
  }
  follow();
}

/** The arrows stay where they are on the screen, however long the versions are and whatever follows them. */
function step(view, turn, by) {
  const versions = versionsOf(turn);
  const next = versions[versions.indexOf(turn) + by];
  if (!next) return;
  const place = [...$("thread").children].indexOf(view);
  const top = () => $("thread").children[place].querySelector(".versions").getBoundingClientRect().top;
  const before = top();
  showVersion(next);
  scroller.scrollTop += top() - before;
  following = false;
  follow();
}

const isAtEnd = () => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END_PX;

function noteScroll() {
  if (isAtEnd()) following = true;
  else if (scroller.scrollTop < lastTop) following = false;
  lastTop = scroller.scrollTop;
  $("to-end").hidden = following;
}

function follow() {
  if (following && $("welcome").hidden) scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
  $("to-end").hidden = following || isAtEnd();
}

scroller.onscroll = noteScroll;
$("to-end").onclick = () => {
  following = true;
  follow();
  scroller.focus();
};
// Whoever unfolds something wants to read it from its start.
scroller.onclick = ({ target }) => {
  if (target.closest("summary, .raw") && !running.has(chat.id)) following = false;
};
const sizes = new ResizeObserver(follow);
sizes.observe(scroller);
sizes.observe($("thread"));
new ResizeObserver(drawThread).observe(scroller, { box: "border-box" }); // a table is fitted to the width
