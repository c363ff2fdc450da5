// A turn as a request in OpenAI's format, and as a curl command.

import { CHAT_URL, key } from "./api.js";
import { pathTo } from "./chats.js";
import { loadFile } from "./storage.js";

/** What each message of the request is made from: `{role, text, files}`, or an answer. */
export function sourcesOf(chat, turn) {
  const sources = turn.options.system ? [{ role: "system", text: turn.options.system, files: [] }] : [];
  for (const { id, text, files, answer } of pathTo(chat, turn.id)) {
    sources.push({ role: "user", text, files });
    if (id !== turn.id && answer.text.trim()) sources.push({ role: "assistant", ...answer, files: [] });
  }
  return sources;
}

/** As JSON. The schema goes as it was typed, since JSON.parse would move fields such as "2024" to the front. */
export async function requestFor(chat, turn, more = {}) {
  const { system, schema, ...options } = turn.options;
  const messages = await Promise.all(sourcesOf(chat, turn).map(toMessage));
  const request = JSON.stringify({ ...options, ...more, messages });
  if (!schema) return request;
  const typed = typeof schema === "string" ? schema : JSON.stringify(schema);
  const format = `{"type":"json_schema","json_schema":{"name":"answer","schema":${typed}}}`;
  return `${request.slice(0, -1)},"confidence":true,"response_format":${format}}`;
}

// The body is a quoted here-document: the shell expands nothing in it, and a file is too long for an argument.
export async function curlFor(chat, turn) {
  const authorization = key ? '  -H "Authorization: Bearer $MISTRAL_SERVE_API_KEY" \\\n' : "";
  const url = CHAT_URL.href.replaceAll("'", "%27");
  const body = await requestFor(chat, turn);
  const headers = `${authorization}  -H 'Content-Type: application/json'`;
  return `curl '${url}' \\\n${headers} --data-binary @- <<'JSON'\n${body}\nJSON\n`;
}

async function toMessage({ role, text, files, thoughts }) {
  if (!files.length) return { role, content: text, reasoning_content: thoughts || undefined };
  const content = await Promise.all(files.map(toPart));
  if (text.trim()) content.push({ type: "text", text });
  return { role, content };
}

async function toPart(file) {
  if (file.leftOut) return { type: "text", text: `[${file.name} is left out]` }; // or the model would invent it
  const reader = new FileReader();
  reader.readAsDataURL(await loadFile(file));
  await new Promise((resolve) => (reader.onloadend = resolve));
  if (file.type.startsWith("image/")) return { type: "image_url", image_url: { url: reader.result } };
  return { type: "file", file: { filename: file.name, file_data: reader.result } };
}
