// The conversation, and the composer that adds to it.

let turns = []; // of { text, files, answer }
let running = null; // the AbortController of the answer in progress

function refreshComposer() {
  $("question").parentElement.dataset.text = $("question").value; // the style sizes the box by this copy
  $("send").disabled = Boolean(running || filesBeingRead) || (!$("question").value.trim() && !attached.length);
  $("stop").hidden = !running;
  $("welcome").hidden = $("turns").childElementCount > 0;
}

// Messages are written anew each time, so that pictures sent earlier get today's detail setting.
function messagesFor(allTurns, detail) {
  return allTurns.flatMap(({ text, files, answer }) => [
    userMessage(text, files, detail),
    ...(answer === undefined ? [] : [{ role: "assistant", content: answer }]),
  ]);
}

// A question that got no answer goes back into the composer, so that nothing is lost.
function takeBack({ text, files }, faulty) {
  $("question").value = [text, $("question").value].filter(Boolean).join("\n");
  setAttached([...files, ...attached]);
  const tile = $("tray").children[files.indexOf(faulty)];
  tile?.classList.add("faulty");
  tile?.scrollIntoView({ inline: "nearest", block: "nearest" });
}

async function ask(turn) {
  const allTurns = [...turns, turn];
  const detail = $("detail").value;
  const request = requestFor(messagesFor(allTurns, detail));
  const exchange = new Exchange(turn.text, turn.files, allTurns.some(({ files }) => files.length) && detail);
  const { progress } = exchange;
  let faulty;
  running = new AbortController();
  refreshComposer();
  try {
    await streamAnswer(request, running.signal, progress, () => exchange.drawSoon());
  } catch (error) {
    progress.finishReason = running.signal.aborted ? "stopped" : "failed";
    if (!running.signal.aborted) {
      showError(error, request);
      faulty = fileAtFault(error, request);
      if (error.code !== "invalid_api_key") refreshStatus();
    }
  }
  running = null;
  if (!exchange.isShown) return; // a new chat has begun
  if (progress.text || progress.thoughts || progress.usage) {
    turns.push({ ...turn, answer: progress.text.trim() });
    exchange.finish();
  } else {
    exchange.remove();
    takeBack(turn, faulty);
  }
}

// On a touch screen, focus would raise the keyboard over the answer.
const isTouchScreen = () => matchMedia("(pointer: coarse)").matches;
const focusQuestion = () => isTouchScreen() || $("question").focus();

$("composer").oninput = refreshComposer;
$("composer").onsubmit = async (event) => {
  event.preventDefault();
  if ($("send").disabled) return;
  const fallback = attached.some(isPdf) ? "Summarize this document." : `Describe this ${attached.some(isVideo) ? "video" : "image"}.`;
  const turn = { text: $("question").value.trim() || fallback, files: attached };
  $("question").value = "";
  setAttached([]);
  showNotice("");
  focusQuestion();
  await ask(turn);
  refreshComposer();
};
$("question").onkeydown = (event) => {
  // On a touch keyboard, Enter is the only way to start a new line.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || isTouchScreen()) return;
  event.preventDefault();
  $("composer").requestSubmit();
};

const IDEAS = [...$("ideas").children].map((idea) => idea.textContent);
for (const idea of $("ideas").children) {
  // It takes the place of another suggestion, but goes after the user's own words, which it does not send.
  idea.onclick = () => {
    const typed = $("question").value.split("\n").filter((line) => !IDEAS.includes(line)).join("\n").trimEnd();
    $("question").value = [typed, idea.textContent].filter(Boolean).join("\n");
    refreshComposer();
    if (!attached.length) $("files").click();
    else if (typed) focusQuestion();
    else $("composer").requestSubmit();
  };
}
$("actions").onmousedown = (event) => event.preventDefault(); // the caret stays in the message
$("stop").onclick = () => {
  running?.abort();
  focusQuestion();
};
$("new-chat").onclick = () => {
  running?.abort();
  turns = [];
  $("turns").replaceChildren();
  showNotice("");
  refreshComposer();
  focusQuestion();
};
refreshComposer();
