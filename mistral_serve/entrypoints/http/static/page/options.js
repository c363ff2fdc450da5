// The panel of options. A chat keeps them as they were typed, and a turn as they were sent.

import { changed, chat } from "./chats.js";
import { model } from "./connection.js";
import { $, notify, setText } from "./dom.js";
import { showPanel } from "./panels.js";

const form = $("option-form");
const fields = [...form.querySelectorAll("[name]")];
const HINT = $("schema-hint").textContent;

export function drawOptions() {
  for (const field of fields) {
    const typed = chat.options[field.name] ?? "";
    if (field.value !== typed) field.value = typed;
  }
  $("thinking").hidden = !model?.capabilities.reasoning;
  const { schema, mistake = "" } = parseSchema(form.schema.value);
  form.schema.setCustomValidity(mistake);
  setText($("schema-hint"), mistake || HINT);
  const given = Boolean(schema || mistake);
  $("example-schema").hidden = given;
  $("clear-schema").hidden = !given;
  $("show-schema").classList.toggle("on", given);
  setText($("show-schema").lastChild, given ? "Schema on" : "Schema");
}

/** The options for a new turn. If one is mistyped, it says so and returns nothing. */
export function readOptions() {
  const mistyped = fields.find((field) => !field.validity.valid);
  if (mistyped) {
    notify(`${mistyped.labels[0].firstChild.data.trim()}: ${mistyped.validationMessage}`);
    return void showField(mistyped);
  }
  const number = (field) => (field.value === "" ? undefined : field.valueAsNumber);
  return {
    model: model?.id,
    system: form.system.value,
    temperature: number(form.temperature),
    max_tokens: number(form.max_tokens),
    // Chosen here and not by the server, so that the same request can be made again.
    seed: number(form.seed) ?? Math.floor(Math.random() * 2 ** 31),
    reasoning_effort: form.reasoning_effort.value || undefined,
    schema: parseSchema(form.schema.value).schema,
  };
}

export function setSchema(text) {
  chat.options.schema = text;
  changed();
}

function parseSchema(text) {
  if (!text.trim()) return {};
  try {
    const schema = JSON.parse(text.trim());
    return text.trim().startsWith("{") ? { schema } : { mistake: "A schema is a JSON object, in { and }." };
  } catch (error) {
    return { mistake: `This is not JSON. ${error.message}` };
  }
}

function showField(field) {
  showPanel($("options"));
  field.focus();
}

form.onsubmit = (event) => event.preventDefault();
form.oninput = ({ target }) => {
  chat.options[target.name] = target.value;
  changed();
};
$("show-schema").onclick = () => showField(form.schema);
$("clear-schema").onclick = () => {
  setSchema("");
  form.schema.focus();
};
