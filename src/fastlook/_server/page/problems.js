// The server's errors are written for programs and operators. These are the same in the page's own words.

const PLAIN_WORDS = {
  unreachable: "The server cannot be reached.",
  model_loading: "The model is still loading. Try again shortly.",
  server_stopping: "The server is stopping. Ask again once it is back.",
  server_stopped: "The server was stopped before the answer ended.",
  engine_stopped: "The model has stopped working, and the server needs a restart.",
  queue_full: "The server is busy. Try again in a moment.",
  invalid_api_key: "This server needs its key. Send a message to enter it.",
  foreign_origin: "The server does not know this page's address. A proxy before it must pass the host name on.",
  images_not_supported: "This model reads only text. Remove the files, or start a new chat.",
  request_too_large: "This chat is too large for the server. Send fewer or smaller files, or start a new chat.",
  context_length_exceeded: "This chat is too long for the model. Send less, or start a new chat.",
};
const SETTING_NAMES = { temperature: "Temperature", max_tokens: "Most tokens" };
const JARGON = /--[a-z]|[a-z]_[a-z]|\w=/; // a flag, a field or an argument

// The file that `param`, such as "messages[0].content[2]", points at.
function fileAtFault({ param }, request) {
  const [, message, part] = param?.match(/^messages\[(\d+)\]\.content\[(\d+)\]/) ?? [];
  return fileOfPart.get(request?.messages[message]?.content[part]);
}

function explain(error, request) {
  const { code, param } = error;
  if (Object.hasOwn(PLAIN_WORDS, code)) return PLAIN_WORDS[code];
  const said = error.message.replace(`${param}: `, "");
  const name = fileAtFault(error, request)?.name;
  if (code === "too_many_images") {
    const [, pages] = said.match(/has ([\d,]+) pages\./) ?? [];
    const [, most] = said.match(/max_images is (\d+)/) ?? [];
    const length = pages ? `${name} has ${pages} pages. ` : "";
    return `${length}A chat holds at most ${most} pictures and pages. Send fewer, or start a new chat.`;
  }
  if (code === "image_too_large" || code === "video_too_large") return `${name} is too large for this server. Send a smaller copy.`;
  if (Object.hasOwn(SETTING_NAMES, param)) return `${said.replace(param, SETTING_NAMES[param])} Change it in Settings.`;

  // The cause always stays. Later sentences go if only an operator could act on them.
  const [cause, ...advice] = said.split(/(?<=\.) (?=[A-Z])/);
  const text = [cause, ...advice.filter((sentence) => !JARGON.test(sentence))].join(" ");
  if (!name) return text;
  const aboutFile = text.replace(/ \(.*\)(?=\.$)/, ""); // the decoder's own words
  return /^The (image|video) /.test(aboutFile) ? name + aboutFile.slice("The image".length) : `${name}: ${aboutFile}`;
}

let noticeIsAboutServer = false;

function showNotice(text) {
  $("notice").textContent = text;
  $("notice").hidden = !text;
  noticeIsAboutServer = false;
}

function showError(error, request) {
  showNotice(explain(error, request));
  noticeIsAboutServer = error.code in SERVER_STATES;
}
