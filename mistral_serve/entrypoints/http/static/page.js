// The page's parts each draw themselves from the chat that is open, whenever it changes.

import { onChange } from "./page/chats.js";
import { drawComposer } from "./page/composer.js";
import { connect } from "./page/connection.js";
import { drawNotice } from "./page/notices.js";
import { drawOptions } from "./page/options.js";
import { drawSidebar } from "./page/sidebar.js";
import { drawThread } from "./page/thread.js";
import "./page/drop.js";
import "./page/example.js";

function draw() {
  drawOptions();
  drawSidebar();
  drawNotice();
  drawComposer();
  drawThread();
}

// A click often changes what lies under the pointer, so the second click of a double click must not count.
// Some buttons are there to be clicked again and again.
function ignoreSecondClick(event) {
  if (event.detail < 2 || !event.target.closest("button") || event.target.closest(".versions, .remove")) return;
  event.preventDefault();
  event.stopPropagation();
}

document.addEventListener("click", ignoreSecondClick, { capture: true });
onChange(draw);
draw();
connect();
