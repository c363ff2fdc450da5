// A failure in the page's words: what happened, and what to do.

import { Refusal, Unreachable } from "./api.js";
import { connect } from "./connection.js";
import { capitalized } from "./dom.js";

const LABELS = {
  body: "The request",
  max_tokens: "Max tokens",
  messages: "The conversation",
  response_format: "JSON Schema",
  seed: "Seed",
  temperature: "Temperature",
};

/** `sources` are those of the request's messages. Returns a `message`, and the `file` if one is to blame. */
export async function explain(error, sources) {
  if (error instanceof Unreachable) return { message: await explainSilence(sources) };
  if (!(error instanceof Refusal)) return { message: error.message };
  if (error.status === 401 || error.status === 503) connect();
  if (error.code === "invalid_api_key") return { message: "Enter the API key, then try again." };

  const [, field, index, part] = error.param?.match(/^(\w+)(?:\[(\d+)\]\.content\[(\d+)\])?/) ?? [];
  const file = sources[index]?.files[part];
  const subject = file?.name ?? LABELS[field];
  const cause = error.message.replace(`${error.param}: `, "");
  const sentence = subject ? `${subject}: ${cause}` : capitalized(error.message);
  return { message: `${sentence}. ${wayOut(error, file)}`.trim(), file };
}

async function explainSilence(sources) {
  if (!(await connect())) return "The server cannot be reached. Check that it is running, then try again.";
  // A server that refuses a large body may hang up on it, and then the browser never sees the refusal.
  const withFiles = sources.some((source) => source.files.length);
  const advice = withFiles ? "Try again, with fewer or smaller files if it breaks again." : "Try again.";
  return `The connection to the server broke. ${advice}`;
}

function wayOut(error, file) {
  if (file) return "Remove it, then try again.";
  if (error.status === 413) return "Send fewer or smaller files, or start a new chat.";
  if (error.code === "context_length_exceeded" && error.param === "messages") return "A new chat starts empty.";
  return "";
}
