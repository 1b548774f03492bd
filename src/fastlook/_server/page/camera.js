// The camera: one photo for the chat, or a live loop that asks about the newest frame again and again.

const LIVE_SIDE = 640;
const LIVE_TOKENS = 60;
const LIVE_LEAST_MS = 250; // a fast model would replace captions before they could be read
const PHOTO_SIDE = 2048;

let facing = "environment";
let live = null; // the running loop's AbortController

function releaseCamera() {
  $("video").srcObject?.getTracks().forEach((track) => track.stop());
  $("video").srcObject = null;
}

async function openCamera() {
  showNotice("");
  if (!navigator.mediaDevices) {
    return showNotice("Browsers allow the camera only on localhost or over HTTPS. Add an image instead.");
  }
  try {
    releaseCamera(); // phones open one camera at a time
    const stream = await navigator.mediaDevices.getUserMedia({ video: { facingMode: facing, width: 1280 } });
    releaseCamera(); // a second click may have opened another meanwhile
    $("video").srcObject = stream;
    await $("video").play();
    if (!$("camera").open) $("camera").showModal();
    const devices = await navigator.mediaDevices.enumerateDevices();
    $("flip").hidden = devices.filter((device) => device.kind === "videoinput").length < 2;
  } catch (error) {
    releaseCamera();
    $("camera").close();
    showNotice(`The camera cannot be opened: ${error.message}`);
  }
}

function grabFrame(longestSide) {
  const { videoWidth, videoHeight } = $("video");
  const scale = Math.min(1, longestSide / Math.max(videoWidth, videoHeight));
  const canvas = document.createElement("canvas");
  canvas.width = Math.round(videoWidth * scale);
  canvas.height = Math.round(videoHeight * scale);
  canvas.getContext("2d").drawImage($("video"), 0, 0, canvas.width, canvas.height);
  return canvas.toDataURL("image/jpeg", 0.9);
}

async function describeFrame(signal) {
  const message = userMessage($("live-question").value, [{ url: grabFrame(LIVE_SIDE) }], "low");
  const progress = { text: "", thoughts: "" };
  const showCaption = () => ($("caption").textContent = progress.text.trim());
  // Only the first caption streams. Later ones replace it whole, so that it does not flicker.
  const onChange = $("caption").textContent ? () => {} : showCaption;
  await streamAnswer({ ...requestFor([message], "off"), max_tokens: LIVE_TOKENS }, signal, progress, onChange);
  showCaption();
  const first = progress.firstMs && `${formatTime(progress.firstMs)} to first token`;
  const rate = progress.rate && `${formatRate(progress.rate)} tok/s`;
  $("live-speed").textContent = [first, rate].filter(Boolean).join(" · ") || "Live";
}

function setLive(controller) {
  live?.abort();
  live = controller;
  $("live").setAttribute("aria-pressed", Boolean(live));
  $("live").textContent = live ? "Stop" : "Go live";
  $("live-speed").textContent = "Live";
  $("live-speed").hidden = !live;
}

async function runLive() {
  setLive(new AbortController());
  const { signal } = live;
  $("caption").textContent = "";
  try {
    while (!signal.aborted) {
      const pause = new Promise((resolve) => setTimeout(resolve, LIVE_LEAST_MS));
      if ($("video").videoWidth && !document.hidden) await describeFrame(signal);
      await pause;
    }
  } catch (error) {
    if (signal.aborted) return;
    setLive(null);
    $("caption").textContent = explain(error);
  }
}

$("open-camera").onclick = openCamera;
$("close-camera").onclick = () => $("camera").close();
$("live").onclick = () => (live ? setLive(null) : runLive());
$("flip").onclick = () => {
  facing = facing === "user" ? "environment" : "user";
  openCamera();
};
$("snap").onclick = () => {
  setAttached([...attached, { name: "Camera photo", url: grabFrame(PHOTO_SIDE) }]);
  $("camera").close();
  $("question").focus();
};
$("camera").onclose = () => {
  setLive(null);
  releaseCamera();
  $("caption").textContent = "";
};
