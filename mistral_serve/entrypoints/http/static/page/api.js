// Calls to the server. Each failure becomes a `Refusal` or an `Unreachable`.

import { HOME } from "./storage.js";

export const CHAT_URL = new URL("v1/chat/completions", document.baseURI);
const KEY = `${HOME}:key`;

export class Unreachable extends Error {}

export class Refusal extends Error {
  constructor({ message, param, code }, status) {
    super(message);
    Object.assign(this, { param, code, status });
  }
}

// The key outlasts a reload, but not the tab. Where storage is turned off, it is asked for again.
export let key = "";
try {
  key = sessionStorage.getItem(KEY) ?? "";
} catch {}

export function setKey(typed) {
  key = typed.trim();
  try {
    sessionStorage.setItem(KEY, key);
  } catch {}
}

export async function call(url, options = {}) {
  // Only a page of the server's own origin can send this header, so the server knows its page behind a proxy too.
  const headers = { ...options.headers, "X-Mistral-Serve-Page": "1" };
  // A header is bytes, and the server compares UTF-8.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const response = await fetch(url, { ...options, headers }).catch(unreachable);
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // a proxy's refusal is not JSON
  if (body?.error?.message) throw new Refusal(body.error, response.status);
  if (response.status >= 502) unreachable();
  throw new Refusal({ message: `the server, or a proxy before it, answered ${response.status}` }, response.status);
}

export async function* streamChat(body, signal) {
  const headers = { "Content-Type": "application/json" };
  const response = await call(CHAT_URL, { method: "POST", headers, body, signal });
  for await (const data of eventsOf(response)) {
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw new Refusal(chunk.error);
    yield chunk;
  }
  unreachable();
}

/** The data of each server-sent event. Comments and other fields, which proxies add, are passed over. */
async function* eventsOf(response) {
  let data = [];
  for await (const line of linesOf(response)) {
    if (line.startsWith("data:")) data.push(line.replace(/^data: ?/, ""));
    if (line) continue;
    if (data.join("")) yield data.join("\n");
    data = [];
  }
}

async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { done, value } = await reader.read().catch(unreachable);
    if (done) return;
    const lines = (unfinished + value).split(/\r?\n/);
    unfinished = lines.pop();
    yield* lines;
  }
}

function unreachable() {
  throw new Unreachable();
}
