// Pictures, clips and PDFs waiting to be sent: picked, dropped, pasted or photographed.

let attached = []; // of { name, url }, where url is a data URL of the file's own bytes
let filesBeingRead = 0;

// A clip, a PDF, or a format that the browser cannot draw, such as HEIC or TIFF, is shown by its name.
function previewOf(file) {
  const label = $("file-template").content.firstElementChild.cloneNode(true);
  label.title = label.lastElementChild.textContent = file.name;
  if (isPdf(file) || isVideo(file)) return label;
  const image = Object.assign(new Image(), { src: file.url, alt: file.name, title: file.name });
  image.onerror = () => image.replaceWith(label);
  return image;
}

function setAttached(files) {
  attached = files;
  const tiles = files.map((file) => {
    const tile = $("attachment-template").content.firstElementChild.cloneNode(true);
    const remove = tile.querySelector("button");
    remove.setAttribute("aria-label", `Remove ${file.name}`);
    remove.onclick = () => {
      if (tile.matches(".faulty")) showNotice("");
      setAttached(attached.filter((other) => other !== file));
    };
    tile.prepend(previewOf(file));
    return tile;
  });
  $("tray").replaceChildren(...tiles);
  refreshComposer();
}

function readAsDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

async function attachFiles(files) {
  showNotice("");
  if (document.body.classList.contains("blind")) return showNotice("This model reads only text.");
  const problems = [];
  filesBeingRead += 1; // a question must not leave without them
  refreshComposer();
  for (const file of files) {
    // Browsers give no type to formats they do not know, so the server judges those.
    const isClip = file.type.startsWith("video/") || /\.(mkv|mov|m4v|avi|flv|wmv|mts|m2ts)$/i.test(file.name);
    if (isClip && !document.body.classList.contains("watches")) {
      problems.push(`${file.name} is a video, and this model was not trained on video.`);
      continue;
    }
    if (!isClip && file.type && !/^image\/|^application\/(pdf|octet-stream)$/.test(file.type)) {
      problems.push(`${file.name} is not an image or a PDF.`);
      continue;
    }
    try {
      const url = await readAsDataUrl(isClip ? file.slice(0, file.size, "video/mp4") : file); // its bytes say which kind
      setAttached([...attached, { name: file.name, url }]);
    } catch {
      problems.push(`${file.name} cannot be read.`);
    }
  }
  filesBeingRead -= 1;
  refreshComposer();
  showNotice(problems.join(" "));
  $("question").focus();
}

$("pick").onclick = $("drop-zone").onclick = () => $("files").click();
$("files").onchange = () => {
  attachFiles([...$("files").files]);
  $("files").value = ""; // so that the same file can be picked again
};

document.addEventListener("paste", (event) => {
  const files = [...event.clipboardData.files];
  if (!files.length || document.querySelector("dialog[open]")) return;
  // A file manager puts the files' names or paths beside them, which nobody means to paste.
  const lines = event.clipboardData.getData("text/plain").split(/[\r\n]+/).filter(Boolean);
  if (lines.every((line) => files.some(({ name }) => line.split(/[\\/]/).pop() === name))) event.preventDefault();
  else $("question").focus(); // the browser then pastes the text there
  attachFiles(files);
});

let dragDepth = 0;
function onFileDrag(type, handle) {
  document.addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    handle(event);
    $("drop-cover").hidden = dragDepth <= 0;
  });
}
onFileDrag("dragenter", () => (dragDepth += 1));
onFileDrag("dragleave", () => (dragDepth -= 1));
onFileDrag("dragover", (event) => (event.dataTransfer.dropEffect = "copy"));
onFileDrag("drop", (event) => {
  dragDepth = 0;
  attachFiles([...event.dataTransfer.files]);
});
