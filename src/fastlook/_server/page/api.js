// Talking to the server. Paths are relative, so the page also works under a proxy's prefix.

const $ = (id) => document.getElementById(id);
const KEY_STORE = "fastlook.key.v1";

const failure = ({ message, ...fields }) => Object.assign(new Error(message), fields);

let keyDialog = null; // requests that are refused together wait for the same answer

// Resolves to whether a key was entered.
function askForKey() {
  $("wrong-key").hidden = !sessionStorage.getItem(KEY_STORE);
  $("key").value = "";
  $("key-dialog").showModal();
  return new Promise((resolve) => {
    let entered = false;
    $("key-form").onsubmit = () => {
      sessionStorage.setItem(KEY_STORE, $("key").value.trim());
      entered = true;
    };
    $("key-dialog").addEventListener("close", () => resolve(entered), { once: true });
  }).finally(() => (keyDialog = null));
}

async function call(path, options = {}) {
  const key = sessionStorage.getItem(KEY_STORE);
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers }).catch((error) => {
    throw error.name === "AbortError" ? error : failure({ code: "unreachable" });
  });
  if (response.ok) return response;
  if (response.status === 401 && (await (keyDialog ??= askForKey()))) return call(path, options);
  const body = await response.json().catch(() => null);
  throw failure(body?.error ?? { message: `The server answered with status ${response.status}.` });
}

async function* readEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  const next = () => reader.read().catch(() => ({ done: true }));
  for (let read = await next(); !read.done; read = await next()) {
    const events = (unfinished + read.value).split("\n\n");
    unfinished = events.pop();
    for (const event of events) {
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      yield JSON.parse(data);
    }
  }
  throw new Error("The connection closed before the answer ended.");
}

// Streams an answer into `progress`, calling `onChange` as it grows. Times are as this browser sees them.
async function streamAnswer(request, signal, progress, onChange) {
  const body = JSON.stringify({ ...request, stream: true, stream_options: { include_usage: true } });
  const started = performance.now();
  let firstAt;
  let pieces = 0;
  for await (const chunk of readEvents(await call("v1/chat/completions", { method: "POST", body, signal }))) {
    if (chunk.error) throw failure(chunk.error);
    const now = performance.now();
    const [choice] = chunk.choices;
    const { content, reasoning_content: thought } = choice?.delta ?? {};
    if (content || thought) {
      firstAt ??= now;
      pieces += 1;
      progress.text += content ?? "";
      progress.thoughts += thought ?? "";
      progress.firstMs = firstAt - started;
    }
    progress.finishReason ??= choice?.finish_reason;
    progress.usage = chunk.usage;
    // Pieces stand in for tokens until the true count arrives. Too short a span gives no fair rate.
    const tokens = chunk.usage?.completion_tokens ?? pieces;
    if (tokens > 1 && now - firstAt >= 10) progress.rate = ((tokens - 1) * 1000) / (now - firstAt);
    onChange();
  }
}

const fileOfPart = new WeakMap(); // errors name a part of the request, and people know only their files

const isPdf = (file) => file.url.startsWith("data:application/pdf");
const isVideo = (file) => file.url.startsWith("data:video/");

function partFor(file, detail) {
  const part = isVideo(file)
    ? { type: "video_url", video_url: { url: file.url } }
    : isPdf(file)
    ? { type: "file", file: { filename: file.name, file_data: file.url, detail } }
    : { type: "image_url", image_url: { url: file.url, detail } };
  fileOfPart.set(part, file);
  return part;
}

function userMessage(text, files, detail) {
  return { role: "user", content: [...files.map((file) => partFor(file, detail)), { type: "text", text }] };
}

const formatTime = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(1)} s`);
const formatRate = (rate) => rate.toFixed(rate < 100 ? 1 : 0);
