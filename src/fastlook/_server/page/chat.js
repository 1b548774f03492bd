// The conversation. Text from the model, the user or a file's name is only ever set as textContent.

let conversation = [];
let running = null; // the AbortController of the answer in progress

function refreshComposer() {
  const question = $("question");
  question.style.height = "auto";
  question.style.height = `${question.scrollHeight}px`;
  $("send").disabled = !question.value.trim() && !attached.length;
  $("send").hidden = Boolean(running);
  $("stop").hidden = !running;
  $("welcome").hidden = $("turns").childElementCount > 0;
}

// Keeps the end in view, unless the reader has scrolled away from it.
function following(change) {
  const scroller = $("scroller");
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
  change();
  if (atEnd) scroller.scrollTop = scroller.scrollHeight;
}

function addExchange(text, pictures) {
  const exchange = $("exchange-template").content.firstElementChild.cloneNode(true);
  const toEnd = () => ($("scroller").scrollTop = $("scroller").scrollHeight);
  exchange.querySelector(".question p").textContent = text;
  exchange.querySelector(".pictures").append(...pictures.map(previewOf));
  exchange.addEventListener("load", toEnd, { capture: true }); // a picture takes its room late
  exchange.setAttribute("aria-busy", true);
  $("turns").append(exchange);
  toEnd();
  return exchange;
}

function showProgress(exchange, { text, firstMs, rate, usage, finishReason }) {
  const figures = {
    first: firstMs && formatTime(firstMs),
    rate: rate && formatRate(rate),
    tokens: usage?.completion_tokens.toLocaleString(),
    cached: usage?.prompt_tokens_details.cached_tokens,
    ending: { length: "reached the token limit", stopped: "stopped", failed: "cut short" }[finishReason],
  };
  exchange.querySelector(".answer").textContent = text.trimStart();
  for (const chip of exchange.querySelectorAll("[data-figure]")) {
    const value = figures[chip.dataset.figure];
    chip.hidden = !value;
    chip.firstElementChild.textContent = value ?? "";
  }
}

function offerCopy(exchange, text) {
  const button = exchange.querySelector(".copy");
  const showIcon = (name) => button.querySelector("use").setAttribute("href", `#i-${name}`);
  button.hidden = !navigator.clipboard;
  button.onclick = async () => {
    await navigator.clipboard.writeText(text.trim());
    showIcon("check");
    setTimeout(() => showIcon("copy"), 1500);
  };
}

// A question that got no answer goes back into the composer, so that nothing is lost.
function takeBack(exchange, text, pictures) {
  exchange.remove();
  $("question").value = [text, $("question").value].filter(Boolean).join("\n");
  setAttached([...pictures, ...attached]);
}

async function ask(text, pictures) {
  const message = userMessage(text, pictures.map((picture) => picture.url), $("detail").value);
  const exchange = addExchange(text, pictures);
  const progress = { text: "" };
  let frame = 0;
  const draw = () => {
    frame = 0;
    following(() => showProgress(exchange, progress));
  };
  running = new AbortController();
  refreshComposer();
  try {
    // Drawn once a frame, however fast the tokens come.
    const onChange = () => (frame ||= requestAnimationFrame(draw));
    await streamAnswer(requestFor([...conversation, message]), running.signal, progress, onChange);
  } catch (error) {
    progress.finishReason = running.signal.aborted ? "stopped" : "failed";
    if (!running.signal.aborted) showNotice(error.message);
  }
  running = null;
  if (!exchange.isConnected) return; // a new chat has begun
  if (!progress.text && !progress.usage) return takeBack(exchange, text, pictures);
  conversation.push(message, { role: "assistant", content: progress.text.trim() });
  exchange.setAttribute("aria-busy", false);
  following(() => offerCopy(exchange, progress.text));
  draw();
}

$("composer").oninput = refreshComposer;
$("composer").onsubmit = async (event) => {
  event.preventDefault();
  if (running || $("send").disabled) return;
  const [text, pictures] = [$("question").value.trim() || "Describe this image.", attached];
  $("question").value = "";
  setAttached([]);
  showNotice("");
  await ask(text, pictures);
  refreshComposer();
};
$("question").onkeydown = (event) => {
  // On a touch keyboard, Enter is the only way to start a new line.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  if (matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  $("composer").requestSubmit();
};
for (const idea of $("ideas").children) {
  idea.onclick = () => {
    $("question").value = idea.textContent;
    refreshComposer();
    attached.length ? $("composer").requestSubmit() : $("files").click();
  };
}
$("stop").onclick = () => running?.abort();
$("open-settings").onclick = () => $("settings").showModal();
$("new-chat").onclick = () => {
  running?.abort();
  conversation = [];
  $("turns").replaceChildren();
  showNotice("");
  refreshComposer();
  $("question").focus();
};
refreshComposer();
