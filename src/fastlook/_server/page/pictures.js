// Images waiting to be sent: picked, dropped, pasted or photographed.

let attached = []; // of { name, url }, where url is a data URL of the file's own bytes

// A format that the browser cannot draw, such as HEIC or TIFF, is shown by its name.
function previewOf({ name, url }) {
  const image = Object.assign(new Image(), { src: url, alt: name, title: name });
  const label = Object.assign(document.createElement("span"), { className: "file-name", textContent: name });
  image.onerror = () => image.replaceWith(label);
  return image;
}

function setAttached(pictures) {
  attached = pictures;
  const tiles = pictures.map((picture) => {
    const tile = $("attachment-template").content.firstElementChild.cloneNode(true);
    const remove = tile.querySelector("button");
    remove.setAttribute("aria-label", `Remove ${picture.name}`);
    remove.onclick = () => setAttached(attached.filter((other) => other !== picture));
    tile.prepend(previewOf(picture));
    return tile;
  });
  $("tray").replaceChildren(...tiles);
  $("composer").dispatchEvent(new Event("input"));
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
  for (const file of files) {
    // Browsers give no type to formats they do not know, so the server judges those.
    if (file.type && !/^image\/|^application\/(pdf|octet-stream)$/.test(file.type)) {
      showNotice(`${file.name} is not an image.`);
      continue;
    }
    try {
      const url = await readAsDataUrl(file);
      setAttached([...attached, { name: file.name, url }]);
    } catch {
      showNotice(`${file.name} cannot be read.`);
    }
  }
  $("question").focus();
}

$("pick").onclick = $("drop-zone").onclick = () => $("files").click();
$("files").onchange = () => {
  attachFiles([...$("files").files]);
  $("files").value = ""; // so that the same file can be picked again
};

document.addEventListener("paste", (event) => {
  if (!event.clipboardData.files.length) return;
  event.preventDefault();
  attachFiles([...event.clipboardData.files]);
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
