// The three ways in for a file: picked, dropped or pasted.

import { $ } from "./dom.js";
import { attach } from "./files.js";

$("attach").onclick = $("start-with-file").onclick = () => $("picker").click();
$("picker").onchange = ({ target }) => {
  attach(target.files);
  target.value = ""; // so that the same file can be picked again
  $("prompt").focus();
};

document.addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  // Office programs put a picture of the copied text beside the text itself.
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  attach(files);
});

for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return; // dragged text still lands in a field
    event.preventDefault();
    $("drop-zone").hidden = type !== "dragover";
    if (type === "drop") attach(event.dataTransfer.files);
  });
}
