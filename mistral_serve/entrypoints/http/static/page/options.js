// The panel of options. A chat keeps them as they were typed, and a turn as they were sent.

import { changed, chat } from "./chats.js";
import { model } from "./connection.js";
import { $, setText } from "./dom.js";
import { noticeOf, notify } from "./notices.js";
import { showPanel } from "./panels.js";
import { impliedSchema } from "./sample.js";

const form = $("option-form");
const fields = [...form.querySelectorAll("[name]")];
const SAMPLE = "This looks like a sample record, and not like a schema.";

export function drawOptions() {
  for (const field of fields) {
    const typed = chat.options[field.name] ?? "";
    if (field.value !== typed) field.value = typed;
  }
  $("thinking").hidden = !model?.capabilities.reasoning;
  const schema = form.schema.value.trim();
  form.schema.setCustomValidity(schema && mistakeInSchema(schema));
  // In the panel too, since on a phone it hides the notice.
  const { message, aboutOption } = noticeOf(chat);
  const isSample = Boolean(impliedSchema(form.schema.value));
  setText($("option-mistake"), isSample ? SAMPLE : mistakeIn(mistyped()) || (aboutOption ? message : ""));
  $("use-implied").hidden = !isSample;
  const given = Boolean(schema);
  $("example-schema").hidden = given;
  $("clear-schema").hidden = !given;
  $("former-schema").hidden = !chat.formerSchemas?.length;
  $("show-schema").classList.toggle("on", given);
  setText($("show-schema").lastChild, given ? "Schema on" : "Schema");
}

/** The options for a new turn. If one is mistyped, it says so and returns nothing. */
export function readOptions() {
  const field = mistyped();
  if (field) {
    notify(mistakeIn(field), { holds: () => !field.validity.valid });
    return void showField(field);
  }
  const number = (input) => (input.value === "" ? undefined : input.valueAsNumber);
  return {
    model: model?.id,
    system: form.system.value,
    temperature: number(form.temperature),
    max_tokens: number(form.max_tokens),
    // Chosen here and not by the server, so that the same request can be made again.
    seed: number(form.seed) ?? Math.floor(Math.random() * 2 ** 31),
    reasoning_effort: form.reasoning_effort.value || undefined,
    schema: form.schema.value.trim() || undefined,
  };
}

/** The schema that was there can be brought back. */
export function setSchema(text) {
  const former = new Set([chat.options.schema, ...(chat.formerSchemas ?? [])]);
  chat.formerSchemas = [...former].filter((each) => each?.trim() && each !== text);
  setOption("schema", text);
}

export function remedyForSample({ options }) {
  if (impliedSchema(options.schema)) return { label: $("use-implied").textContent, act: useImplied };
}

function useImplied() {
  setSchema(impliedSchema(form.schema.value) ?? form.schema.value);
  form.schema.setSelectionRange(0, 0); // so that it is read from its start
  showField(form.schema);
}

function setOption(name, text) {
  chat.options[name] = text;
  if (name === "system" || name === "schema") chat.inherited = false;
  if (noticeOf(chat).aboutOption) notify("");
  changed();
}

const mistyped = () => fields.find((field) => !field.validity.valid);
const mistakeIn = (field) => field && `${field.labels[0].firstChild.data.trim()}: ${field.validationMessage}`;

function mistakeInSchema(text) {
  try {
    JSON.parse(text);
    return text.startsWith("{") ? "" : "A schema is a JSON object, in { and }.";
  } catch (error) {
    return `This is not JSON. ${error.message}`;
  }
}

function showField(field) {
  showPanel($("options"));
  field.focus();
}

form.onsubmit = (event) => event.preventDefault();
form.oninput = ({ target }) => setOption(target.name, target.value);
$("use-implied").onclick = useImplied;
$("former-schema").onclick = () => {
  const [latest, ...earlier] = chat.formerSchemas;
  // What it replaces goes to the back, so that further clicks reach every one.
  chat.formerSchemas = [...earlier, chat.options.schema].filter((each) => each.trim());
  setOption("schema", latest);
  form.schema.focus();
};
$("show-schema").onclick = () => showField(form.schema);
$("clear-schema").onclick = () => {
  setSchema("");
  form.schema.focus();
};
