// One question and its answer, as they are shown.

const ENDINGS = { length: "reached the token limit", stopped: "stopped", failed: "cut short" };

// Blocks that have not changed stay in place, so a selection in them outlives the next token.
function showBlocks(parent, blocks) {
  const shown = [...parent.children];
  const changed = blocks.findIndex((block, i) => !block.isEqualNode(shown[i] ?? null));
  const kept = changed < 0 ? blocks.length : changed;
  for (const block of shown.slice(kept)) block.remove();
  for (const block of blocks.slice(kept)) parent.append(block);
}

class Exchange {
  progress = { text: "", thoughts: "" };
  #root = $("exchange-template").content.firstElementChild.cloneNode(true);
  #frame = 0;

  constructor(text, files, detail) {
    this.#part(".question p").textContent = text;
    this.#part(".pictures").append(...files.map(previewOf));
    this.detail = detail;
    this.#part(".thoughts").ontoggle = () => this.#draw();
    this.#part(".thoughts summary").onclick = () => this.#holdView();
    this.#part(".as-written").onclick = ({ currentTarget: button }) => {
      button.ariaPressed = button.ariaPressed !== "true";
      this.#holdView();
      this.#draw();
    };
    this.#part(".copy").onclick = () => this.#copy();
    $("turns").append(this.#root);
    setFollowing(true);
  }

  get isShown() {
    return this.#root.isConnected;
  }

  // Once a frame, however fast the tokens come.
  drawSoon() {
    this.#frame ||= requestAnimationFrame(() => this.#draw());
  }

  finish() {
    this.#root.ariaBusy = false;
    this.#part(".copy").hidden = !navigator.clipboard || !this.progress.text;
    this.#part(".as-written").hidden = !this.progress.text;
    this.#draw();
  }

  remove() {
    this.#root.remove();
  }

  #part(selector) {
    return this.#root.querySelector(selector);
  }

  // What the reader unfolds in a finished answer must not be scrolled away from them.
  #holdView() {
    if (this.#root.ariaBusy === "false") setFollowing(false);
  }

  #draw() {
    this.#frame = 0;
    const { text, thoughts, firstMs, rate, usage, finishReason } = this.progress;
    const asWritten = this.#part(".as-written").ariaPressed === "true";
    showBlocks(this.#part(".answer"), asWritten ? [element("pre", [text.trim()])] : renderMarkdown(text));

    const fold = this.#part(".thoughts");
    fold.hidden = !thoughts.trim();
    fold.firstElementChild.textContent = this.#root.ariaBusy === "true" && !text ? "Thinking…" : "Thoughts";
    if (fold.open) showBlocks(fold.lastElementChild, renderMarkdown(thoughts));

    const figures = {
      first: firstMs && formatTime(firstMs),
      rate: rate && formatRate(rate),
      tokens: usage?.completion_tokens.toLocaleString(),
      cached: usage?.prompt_tokens_details.cached_tokens,
      detail: this.detail === "low" && "low detail",
      ending: ENDINGS[finishReason],
    };
    for (const chip of this.#root.querySelectorAll("[data-figure]")) {
      const value = figures[chip.dataset.figure];
      chip.hidden = !value;
      chip.firstElementChild.textContent = value || "";
    }
  }

  async #copy() {
    const showIcon = (name) => this.#part(".copy use").setAttribute("href", `#i-${name}`);
    await navigator.clipboard.writeText(this.progress.text.trim());
    showIcon("check");
    setTimeout(() => showIcon("copy"), 1500);
  }
}
