// The settings dialog. Its fields are kept in this browser, and apply to the whole of each request.

const SETTINGS_STORE = "fastlook.settings.v1";
const settingFields = [...$("settings").querySelectorAll("[id]:is(input, textarea, select)")];

function restoreSettings() {
  const stored = JSON.parse(localStorage.getItem(SETTINGS_STORE)) ?? {};
  for (const field of settingFields) field.value = stored[field.id] ?? field.value;
}

function storeSettings() {
  const values = Object.fromEntries(settingFields.map((field) => [field.id, field.value]));
  localStorage.setItem(SETTINGS_STORE, JSON.stringify(values));
}

function requestFor(messages, thinking = $("thinking").value) {
  const system = $("system").value.trim();
  const number = (id) => ($(id).value === "" ? null : Number($(id).value));
  return {
    messages: system ? [{ role: "system", content: system }, ...messages] : messages,
    temperature: number("temperature"),
    max_tokens: number("max-tokens"),
    ...(thinking && document.body.matches(".thinks") && { chat_template_kwargs: { enable_thinking: thinking === "on" } }),
  };
}

$("open-settings").onclick = () => $("settings").showModal();
try {
  restoreSettings();
  $("settings").oninput = storeSettings;
} catch {
  // The browser forbids storage, so settings last until a reload.
}
