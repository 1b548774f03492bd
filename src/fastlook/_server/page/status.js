// The header: which model the server has, and whether it can answer now.

const CHECK_EVERY_MS = 3000;
const CHECK_TIMEOUT_MS = 10000;
const SERVER_STATES = {
  unreachable: "Not connected",
  model_loading: "Loading the model…",
  server_stopping: "Stopping…",
  engine_stopped: "Needs a restart",
  invalid_api_key: "Needs a key",
};

let modelIsKnown = false; // a server that has been away may come back with another
let checking = false;

function showStatus(text, ready) {
  if ($("model").textContent !== text) $("model").textContent = text; // screen readers announce each change
  $("model").classList.toggle("ready", ready);
  if (!ready) $("model").removeAttribute("title");
}

function showModel(model) {
  if (noticeIsAboutServer && !$("model").matches(".ready")) showNotice(""); // it is back
  showStatus(model.id.split("/").filter(Boolean).pop(), true);
  $("model").title = model.id;
  document.body.classList.toggle("blind", !model.supports_images);
  document.body.classList.toggle("watches", Boolean(model.supports_video));
  $("files").accept = $("files").accept.replace(",video/*", "") + (model.supports_video ? ",video/*" : "");
  $("drop-zone").querySelector("strong").textContent = `Choose an image${model.supports_video ? ", a video" : ""} or a PDF`;
  document.body.classList.toggle("thinks", Boolean(model.supports_thinking));
}

async function checkServer() {
  if (checking || document.hidden) return;
  checking = true;
  try {
    await call("ready", { signal: AbortSignal.timeout(CHECK_TIMEOUT_MS) });
    if (!modelIsKnown) showModel((await (await call("v1/models")).json()).data[0]);
    modelIsKnown = true;
  } catch (error) {
    modelIsKnown = error.code === "invalid_api_key"; // whoever closed the dialog is not asked again and again
    showStatus(SERVER_STATES[error.code] ?? SERVER_STATES.unreachable, false);
  }
  checking = false;
}

// For when the header may be wrong: a request has failed, a key was entered, or the tab was out of sight.
function refreshStatus() {
  modelIsKnown = false;
  checkServer();
}

document.addEventListener("visibilitychange", () => $("model").matches(".ready") && refreshStatus());
$("key-form").addEventListener("submit", () => setTimeout(refreshStatus));
setInterval(checkServer, CHECK_EVERY_MS);
checkServer();
