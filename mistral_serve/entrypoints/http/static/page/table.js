// An answer that was held to a JSON Schema, as a table with the model's confidence in each value.

import { element, setText } from "./dom.js";
import { codeBlock, scrolling } from "./markdown.js";

const DOUBTFUL_BELOW = 0.9; // as in a batch job's workbook
const LEGEND = "Each percentage is how sure the model was. Check a value that has a question mark.";

/** A number as the model wrote it. JavaScript would drop the last digit of 12.50, and round a long invoice number. */
class Written {
  constructor(text) {
    this.toString = () => text;
  }
}

function keepDigits(_, value, context) {
  return typeof value === "number" ? new Written(context?.source ?? `${value}`) : value;
}

export function drawRecord(view, { text, end, confidence }) {
  if (end !== "stop") { // it is no JSON yet
    if (!view.firstChild) view.append(element("code", { className: "unformatted" }));
    return setText(view.firstChild, text);
  }
  if (view.querySelector("table")) return;
  const record = JSON.parse(text, keepDigits);
  const scores = confidence ?? {};
  const whole = hasParts(record) ? tableOf(record, "", scores) : table([row([cellOf(record, "", scores)])]);
  view.replaceChildren(scrolling(whole));
  if (view.querySelector("small")) view.append(element("p", { className: "hint" }, LEGEND));
  view.append(element("details", {}, element("summary", {}, "JSON"), codeBlock(text.trim())));
}

const isContainer = (value) => value instanceof Object && !(value instanceof Written);
const hasParts = (value) => isContainer(value) && Object.keys(value).length > 0;
const isObject = (value) => hasParts(value) && !Array.isArray(value);
const inside = (pointer, name) => `${pointer}/${`${name}`.replaceAll("~", "~0").replaceAll("/", "~1")}`;
const table = (rows) => element("table", {}, element("tbody", {}, ...rows));
const row = (cells) => element("tr", {}, ...cells);
const heading = (name, scope) => element("th", { scope, dir: "auto" }, element("span", {}, name));

/** An object has a row for each property. A list has one for each item, and a list of objects has columns too. */
function tableOf(value, pointer, scores) {
  const cell = (parent, at, name) => cellOf(parent[name], inside(at, name), scores);
  if (isObject(value)) {
    return table(Object.keys(value).map((name) => row([heading(name, "row"), cell(value, pointer, name)])));
  }
  if (!value.every(isObject)) return table(value.map((_, index) => row([cell(value, pointer, index)])));
  const columns = [...new Set(value.flatMap(Object.keys))];
  const rows = value.map((item, index) =>
    row(columns.map((name) => (Object.hasOwn(item, name) ? cell(item, inside(pointer, index), name) : element("td")))),
  );
  return table([row(columns.map((name) => heading(name, "col"))), ...rows]);
}

function cellOf(value, pointer, scores) {
  if (hasParts(value)) return element("td", {}, tableOf(value, pointer, scores));
  const absent = value === null || value === "" || isContainer(value);
  const written = absent ? JSON.stringify(value) : `${value}`;
  const text = element("span", { className: absent ? "value absent" : "value", dir: "auto" }, written);
  const score = scores[pointer];
  if (score === undefined) return element("td", {}, text);
  const doubtful = score < DOUBTFUL_BELOW;
  const percent = element("small", { title: "Confidence" }, `${Math.floor(score * 100)}%${doubtful ? " ?" : ""}`);
  return element("td", { className: doubtful ? "doubtful" : "" }, text, percent);
}
