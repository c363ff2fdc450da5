// A sample extraction, so that the first one takes two clicks and no file.

import { chat, isUnused, newChat } from "./chats.js";
import { $, element } from "./dom.js";
import { attach } from "./files.js";
import { setSchema } from "./options.js";

const QUESTION = "Read this receipt. Give the shop, the total and how it was paid, as JSON.";
const SCHEMA = `{
  "type": "object",
  "properties": {
    "shop": {"type": "string", "maxLength": 40},
    "total": {"type": "number"},
    "paid_by": {"enum": ["cash", "card"]}
  },
  "required": ["shop", "total", "paid_by"]
}`;
const RECEIPT = [
  "   Harbour Cafe",
  "",
  "Coffee        3.50",
  "Soup          6.25",
  "Apple pie     4.00",
  "------------------",
  "TOTAL        13.75",
  "",
  "Paid by card",
];

async function drawReceipt() {
  const canvas = element("canvas", { width: 420, height: 460 });
  const pen = canvas.getContext("2d");
  pen.fillStyle = "white";
  pen.fillRect(0, 0, canvas.width, canvas.height);
  Object.assign(pen, { fillStyle: "black", font: "bold 32px monospace" });
  RECEIPT.forEach((line, index) => pen.fillText(line, 36, 64 + 44 * index));
  return new File([await new Promise((resolve) => canvas.toBlob(resolve))], "receipt.png", { type: "image/png" });
}

$("example-schema").onclick = () => {
  setSchema(SCHEMA);
  $("option-form").schema.focus();
};
$("start-with-example").onclick = async () => {
  const receipt = await drawReceipt();
  if (!isUnused(chat)) newChat();
  chat.options = { schema: chat.options.schema }; // another chat's system prompt or limit would spoil it
  chat.draft.text = QUESTION;
  setSchema(SCHEMA);
  attach([receipt]);
  $("prompt").focus();
};
