// An answer that was held to a JSON Schema, as a table with the model's confidence in each value.

import { $, element } from "./dom.js";
import { codeBlock, drawAsWritten, scrolling } from "./markdown.js";
import { readRecord } from "./record.js";

const DOUBTFUL_BELOW = 0.9; // as in a batch job's workbook
const LEGEND = "Each percentage is how sure the model was. Check a value that has a question mark.";
const widths = new WeakMap(); // a view -> the width that its table was made for

export function drawRecord(view, { text, end, confidence }) {
  const width = $("scroller").offsetWidth;
  if (view.querySelector("table") && widths.get(view) === width) return;
  const record = end === "stop" && readRecord(text, confidence ?? {});
  if (!record) return drawAsWritten(view, text);
  widths.set(view, width);
  const open = view.querySelector("details")?.open;
  const whole = (stacked) => (record.parts ? tableOf(record, stacked) : table([row([cellOf(record)])]));
  const box = scrolling(whole(false));
  view.replaceChildren(box);
  if (box.scrollWidth > box.clientWidth) { // a confidence would be out of sight of its value
    box.classList.add("stacked");
    box.replaceChildren(whole(true));
  }
  if (view.querySelector("small")) view.append(element("p", { className: "hint" }, LEGEND));
  view.append(element("details", { open }, element("summary", {}, "JSON"), codeBlock(text.trim())));
}

const table = (rows) => element("table", {}, element("tbody", {}, ...rows));
const row = (cells) => element("tr", {}, ...cells);
const heading = (name, scope) => element("th", { scope, dir: "auto" }, element("span", {}, name));
const namesIn = ({ parts }) => parts.map((part) => part.name);

// A container's score is the least of its parts' and of its own shape's. So only a lower one tells of its shape.
const mayLackPart = ({ score, parts }) => score < DOUBTFUL_BELOW && !parts.some((part) => part.score <= score);
const fitsInRow = (item) =>
  item.parts && !item.isList && !mayLackPart(item) && new Set(namesIn(item)).size === item.parts.length;

/** An object has a row for each property. A list has one for each item, and a list of objects has columns too. */
function tableOf(node, stacked) {
  const { parts, isList } = node;
  const rowOf = (part) => row([...(isList ? [] : [heading(part.name, "row")]), cellOf(part, stacked)]);
  const rows = isList && !stacked && parts.every(fitsInRow) ? inColumns(parts) : parts.map(rowOf);
  if (node.score === undefined || !(isList || mayLackPart(node))) return table(rows);
  const doubt = isList ? "An item may be missing, or one too many" : "A field may be missing, or one too many";
  const whole = scored(element("span", {}, mayLackPart(node) ? doubt : "The whole list"), node.score);
  whole.classList.add("whole");
  whole.colSpan = rows[0].cells.length;
  return table([...rows, row([whole])]);
}

function inColumns(items) {
  const columns = [...new Set(items.flatMap(namesIn))];
  const cell = (part) => (part ? cellOf(part) : element("td"));
  const rows = items.map(({ parts }) => row(columns.map((name) => cell(parts.find((part) => part.name === name)))));
  return [row(columns.map((name) => heading(name, "col"))), ...rows];
}

function cellOf(node, stacked) {
  if (node.parts) return element("td", {}, tableOf(node, stacked));
  const className = node.absent ? "value absent" : "value";
  return scored(element("span", { className, dir: "auto" }, node.text), node.score);
}

function scored(content, score) {
  if (score === undefined) return element("td", {}, content);
  const doubtful = score < DOUBTFUL_BELOW;
  const percent = element("small", { title: "Confidence" }, `${Math.floor(score * 100)}%${doubtful ? " ?" : ""}`);
  return element("td", { className: doubtful ? "doubtful" : "" }, element("div", {}, content, percent));
}
