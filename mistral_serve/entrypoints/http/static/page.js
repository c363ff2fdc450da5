// What the model or the user wrote reaches the page only as text nodes, never as HTML.

const $ = (id) => document.getElementById(id);
const CHAT_URL = new URL("v1/chat/completions", document.baseURI); // relative, so that a proxy may add a prefix
let model;
let running; // the AbortController of the answer under way

function requestBody() {
  const text = $("prompt").value;
  const images = [...$("images").querySelectorAll("img")].map(({ src }) => ({ type: "image_url", image_url: { url: src } }));
  const messages = [{ role: "user", content: images.length ? [...images, { type: "text", text }] : text }];
  if ($("system").value) messages.unshift({ role: "system", content: $("system").value });
  const number = (id) => ($(id).value === "" ? undefined : Number($(id).value));
  return { model, messages, temperature: number("temperature"), max_tokens: number("max-tokens") };
}

async function call(url, options = {}) {
  const headers = { "Content-Type": "application/json" };
  const key = $("key").value.trim();
  // A header is bytes, and the server compares UTF-8.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const response = await fetch(url, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) {
    $("key-field").hidden = false;
    throw new Error(key ? "That API key is wrong." : "This server needs its API key.");
  }
  const body = await response.json().catch(() => null); // a proxy's refusal is not JSON
  throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const events = (unfinished + read.value).split("\n\n");
    unfinished = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection broke before the answer was finished.");
}

async function streamAnswer(signal) {
  const body = JSON.stringify({ ...requestBody(), stream: true, stream_options: { include_usage: true } });
  const sent = performance.now();
  let first, finish;
  let tokens = 0; // counted by chunks, until the last one brings the true number
  for await (const { choices, usage } of chunksOf(await call(CHAT_URL, { method: "POST", body, signal }))) {
    const text = choices[0]?.delta.content;
    finish ??= choices[0]?.finish_reason;
    if (!text && !usage) continue;
    $("answer").append(text ?? "");
    tokens = usage?.completion_tokens ?? tokens + 1;
    const now = performance.now();
    first ??= now;
    $("speed").textContent = [
      tokens > 1 && now > first && `${(((tokens - 1) * 1000) / (now - first)).toFixed(1)} tokens/s`,
      tokens === 1 ? "1 token" : `${tokens} tokens`,
      `first after ${((first - sent) / 1000).toFixed(2)} s`,
      finish === "length" && "cut off at the limit",
    ].filter(Boolean).join(" · ");
  }
}

function showError(message) {
  $("error").textContent = message;
  $("error").hidden = !message;
}

async function sendOrStop(event) {
  event.preventDefault();
  if (running) return running.abort();
  if (!$("prompt").value.trim() && !$("images").children.length) return $("prompt").focus();
  running = new AbortController();
  showError("");
  $("answer").textContent = $("speed").textContent = "";
  $("answer").ariaBusy = "true";
  $("send").textContent = "Stop";
  try {
    await streamAnswer(running.signal);
  } catch (error) {
    if (!running.signal.aborted) showError(error.message);
  } finally {
    running = undefined;
    $("answer").ariaBusy = "false";
    $("send").textContent = "Send";
  }
}

// The body is a quoted here-document: the shell expands nothing in it, and an image is too long for an argument.
function curlCommand(replacer) {
  const key = $("key-field").hidden ? "" : '  -H "Authorization: Bearer $MISTRAL_SERVE_API_KEY" \\\n';
  const body = JSON.stringify(requestBody(), replacer);
  return `curl '${CHAT_URL}' \\\n${key}  -H 'Content-Type: application/json' --data-binary @- <<'JSON'\n${body}\nJSON\n`;
}

function showCurl() {
  $("curl").textContent = curlCommand((name, value) => (name === "url" ? `${value.slice(0, 32)}…` : value));
  $("copy").textContent = "Copy as curl";
}

async function copyCurl() {
  if (navigator.clipboard) {
    await navigator.clipboard.writeText(curlCommand());
  } else { // over plain HTTP to another machine, browsers offer only the old way
    const area = document.body.appendChild(Object.assign(document.createElement("textarea"), { value: curlCommand() }));
    area.select();
    document.execCommand("copy");
    area.remove();
  }
  $("copy").textContent = "Copied";
}

async function addImages(files) {
  for (const file of [...files]) { // one by one, to keep their order
    const reader = new FileReader();
    reader.readAsDataURL(file);
    await new Promise((resolve) => (reader.onloadend = resolve));
    if (reader.error || !file.type.startsWith("image/")) {
      showError(`${file.name} is not an image.`);
      continue;
    }
    const button = Object.assign(document.createElement("button"), { type: "button", title: `Remove ${file.name}` });
    button.append(Object.assign(new Image(), { src: reader.result, alt: file.name }));
    button.onclick = () => {
      button.remove();
      showCurl();
    };
    $("images").append(button);
    showCurl();
  }
}

async function showModel() {
  try {
    model = (await (await call("v1/models")).json()).data[0].id;
    $("model").textContent = model;
    showError("");
  } catch (error) {
    showError(error.message);
  }
  showCurl();
}

$("form").onsubmit = sendOrStop;
$("form").oninput = showCurl;
$("form").onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey) && !running) $("form").requestSubmit();
};
$("key").onchange = showModel;
$("copy").onclick = copyCurl;
$("choose").onclick = () => $("files").click();
$("files").onchange = ({ target }) => {
  addImages(target.files);
  target.value = ""; // so that the same file can be chosen again
};
document.addEventListener("paste", ({ clipboardData }) => addImages(clipboardData.files));
for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return; // dragged text still lands in a field
    event.preventDefault();
    document.body.classList.toggle("dragging", type === "dragover");
    if (type === "drop") addImages(event.dataTransfer.files);
  });
}
showModel();
