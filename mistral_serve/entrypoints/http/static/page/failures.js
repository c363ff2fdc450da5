// A failure in the page's words: what happened, and what to do.

import { Refusal, Unreachable } from "./api.js";
import { connect, trouble } from "./connection.js";
import { capitalized } from "./dom.js";

const OPTIONS = { max_tokens: "Max tokens", response_format: "JSON Schema", seed: "Seed", temperature: "Temperature" };
const LABELS = { ...OPTIONS, body: "The request", messages: "The conversation" };

/** `sources` are those of the request's messages. Returns a notice, with the `file` if one is to blame. */
export async function explain(error, sources) {
  if (error instanceof Unreachable) return whileInTrouble(await explainSilence(sources));
  if (!(error instanceof Refusal)) return { message: error.message, file: error.file };
  if (error.status === 401 || error.status === 503) await connect();
  if (error.code === "invalid_api_key") return whileInTrouble("Enter the API key, then try again.");
  if (error.status === 503) return whileInTrouble(`${capitalized(error.message)}.`);

  const [, field, index, part] = error.param?.match(/^(\w+)(?:\[(\d+)\]\.content\[(\d+)\])?/) ?? [];
  const file = sources[index]?.files[part];
  const subject = file?.name ?? LABELS[field];
  const cause = error.message.replace(`${error.param}: `, "");
  const sentence = subject ? `${subject}: ${cause}` : capitalized(error.message);
  const message = `${sentence.replace(/(?<!\?)$/, ".")} ${wayOut(error)}`.trim();
  return { message, file, aboutOption: field in OPTIONS };
}

const whileInTrouble = (message) => ({ message, holds: trouble && (() => trouble) });

async function explainSilence(sources) {
  if (!(await connect())) return "The server cannot be reached. Check that it is running, then try again.";
  // A server that refuses a large body may hang up on it, and then the browser never sees the refusal.
  const withFiles = sources.some((source) => source.files.length);
  const advice = withFiles ? "Try again, with fewer or smaller files if it breaks again." : "Try again.";
  return `The connection to the server broke. ${advice}`;
}

function wayOut(error) {
  if (error.status === 413) return "Send fewer or smaller files, or start a new chat.";
  if (error.code === "context_length_exceeded" && error.param === "messages") return "A new chat starts empty.";
  return "";
}
