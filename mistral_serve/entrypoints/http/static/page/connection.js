// Whether the server is there, which model it holds, and whether it wants a key.

import { call, key, Refusal, setKey } from "./api.js";
import { redraw } from "./chats.js";
import { $, capitalized, setText } from "./dom.js";

const RETRY_MS = 2000;
const CHECK_MS = 5000; // the server may have been started again, with another model
const PATIENCE_MS = 10000;

/** The model's card, with the `suffixes` of the files that it takes. A new object at each answer of the server. */
export let model;
/** Why the server cannot be used, or "". */
export let trouble = "";
let retry;

/** Keeps trying until the model is ready. Returns whether the server could be reached at this attempt. */
export async function connect() {
  try {
    const response = await call("page/model", { signal: AbortSignal.timeout(PATIENCE_MS) });
    model = await response.json();
    setText($("model"), model.id);
    $("picker").accept = ["image/*", ...model.suffixes]; // for the first, a phone offers its camera
    $("attach").title = `Attach files: ${model.suffixes.join(" ")}`;
    show("");
    retry = setTimeout(check, CHECK_MS);
    redraw();
    return true;
  } catch (error) {
    if (error.code === "invalid_api_key") {
      show(key ? "That API key is wrong." : "This server needs its API key.", { askForKey: true });
    } else {
      show(error instanceof Refusal ? `${capitalized(error.message)}.` : "Waiting for the server…");
      retry = setTimeout(connect, RETRY_MS);
    }
    return error instanceof Refusal;
  }
}

/** A tab that nobody looks at leaves the server alone. */
function check() {
  if (!document.hidden && !trouble) connect();
}

function show(status, { askForKey = false } = {}) {
  clearTimeout(retry);
  trouble = status;
  setText($("connection"), status);
  const asking = !$("key-form").hidden;
  $("key-form").hidden = !askForKey;
  if (document.activeElement.matches("textarea:not(:placeholder-shown)")) return; // someone is typing
  if (askForKey) {
    $("key").focus();
    $("key").select();
  } else if (asking) {
    $("prompt").focus();
  }
}

$("key-form").onsubmit = (event) => {
  event.preventDefault();
  setKey($("key").value);
  connect();
};
document.addEventListener("visibilitychange", check);
addEventListener("focus", check);
