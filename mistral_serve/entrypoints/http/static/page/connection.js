// Whether the server is there, which model it holds, and whether it wants a key.

import { call, key, Refusal, setKey } from "./api.js";
import { redraw } from "./chats.js";
import { $, capitalized, notify, setText } from "./dom.js";

const RETRY_MS = 2000;
const PATIENCE_MS = 10000;

/** The model's card. It is a new object each time that the server is found. */
export let model;
let retry;

/** Keeps trying until the model is ready. Returns whether the server could be reached at this attempt. */
export async function connect() {
  try {
    const response = await call("v1/models", { signal: AbortSignal.timeout(PATIENCE_MS) });
    [model] = (await response.json()).data;
    $("model").textContent = model.id;
    if ($("connection").textContent) notify(""); // it spoke of the trouble that is over now
    show("");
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

function show(status, { askForKey = false } = {}) {
  clearTimeout(retry);
  setText($("connection"), status);
  const asking = !$("key-form").hidden;
  $("key-form").hidden = !askForKey;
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
  notify("");
  connect();
};
