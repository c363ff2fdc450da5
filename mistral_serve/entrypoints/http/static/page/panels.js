// The two side panels. They stand beside the conversation where there is room, and lie over it where there is not.

import { $ } from "./dom.js";

const roomy = matchMedia("(min-width: 1100px)");

export function showPanel(panel) {
  if (roomy.matches) panel.open = true; // `show()` would take the focus
  else if (!panel.open) panel.showModal();
}

export function closeIfInTheWay(panel) {
  if (panel.matches(":modal")) panel.close();
}

function wire(panel, button) {
  const tellState = () => (button.ariaExpanded = panel.open);
  new MutationObserver(tellState).observe(panel, { attributeFilter: ["open"] });
  tellState();
  const closer = panel.querySelector(".close");
  closer.onclick = () => {
    panel.close();
    button.focus();
  };
  button.onclick = () => {
    if (panel.open) return panel.close();
    showPanel(panel);
    closer.focus();
  };
  // A click on the backdrop. The press is what counts, since a selection that began inside may end outside.
  let pressedOutside = false;
  panel.onpointerdown = ({ offsetX, target }) => {
    pressedOutside = target === panel && (offsetX < 0 || offsetX > panel.offsetWidth);
  };
  panel.onclick = ({ target }) => {
    if (pressedOutside && target === panel) panel.close();
  };
  roomy.addEventListener("change", () => panel.close());
}

wire($("chats"), $("show-chats"));
wire($("options"), $("show-options"));
if (roomy.matches) showPanel($("chats"));
