// Markdown to elements. A model's text only ever becomes text nodes, inside elements that are named here.
// Answers are often transcripts, so line breaks, indents, list numbers and formulas stay as they were written.

const MOST_DEPTH = 16; // a model that repeats "> " or "*" must not overflow the stack

function element(tag, children = [], properties = {}) {
  const made = Object.assign(document.createElement(tag), properties);
  for (const child of children) made.append(child);
  return made;
}

// Inside a line.

const INLINE = new RegExp(
  [
    /(?<!`)(?<ticks>`+)(?!`)(?<code>.{1,2000}?)(?<!`)\k<ticks>(?!`)/,
    /(?<formula>\$\$[^$]+\$\$|\$[^\s$](?:[^$\n]*[^\s$])?\$(?!\d)|\\\(.{1,500}?\\\)|\\\[.{1,2000}?\\\])/,
    /\\(?<escaped>[*_`~#|$<>.!+[\]-])/,
    /!?\[(?<label>[^[\]]*)\]\((?<target>(?:https?:\/\/|mailto:)(?:[^\s()[]|\([^\s()]*\))+)(?: "[^"]*")?\)/,
    /<(?<bracketed>https?:\/\/[^\s<>]+)>/,
    /(?<address>https?:\/\/[\w[](?:[!#-'+-;=?-~]|\([!#-'+-;=?-~]*\))*(?<![.,:;!?'_~\]`]))/,
    /(?<run>\*+|_+|~+)/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "gs",
);

// Pictures become links too: loading one would tell its host what the model had read.
function linkTo(href, children) {
  return element("a", children, { href, title: href, target: "_blank", rel: "noopener noreferrer" });
}

// Whether a run of marks can open or close emphasis. Those in 2*3*4 and snake_case do neither.
function sidesOf(run, before = " ", after = " ") {
  const word = run[0] === "_" ? /[\p{L}\p{N}]/u : /[A-Za-z0-9]/;
  const strict = run[0] === "_" || run.length === 1;
  if (run.length > 3 || (run[0] === "~" && run.length !== 2)) return {};
  return {
    opens: /\S/.test(after) && !(word.test(before) && (strict || /\d/.test(after))),
    closes: /\S/.test(before) && !(strict && word.test(after)),
  };
}

// Wraps what follows the matching open marks in `nodes`. Returns the marks that are left over.
function closeEmphasis(run, nodes, open) {
  while (run) {
    const depth = open.findLastIndex((at) => nodes[at][0] === run[0]);
    if (depth < 0) break;
    const at = open[depth];
    const width = Math.min(2, run.length, nodes[at].length);
    nodes.push(element(run[0] === "~" ? "del" : width === 2 ? "strong" : "em", nodes.splice(at + 1)));
    nodes[at] = nodes[at].slice(width);
    run = run.slice(width);
    open.length = nodes[at] ? depth + 1 : depth;
  }
  return run;
}

function renderInline(text, inLink = false) {
  const nodes = [];
  const open = []; // where in `nodes` the marks that wait for a partner are
  let done = 0;
  for (const { 0: whole, index, groups: found } of text.matchAll(INLINE)) {
    nodes.push(text.slice(done, index));
    done = index + whole.length;
    const address = !inLink && (found.bracketed ?? found.address);
    if (found.code) nodes.push(element("code", [found.code.replace(/^ (.+) $/s, "$1")]));
    else if (found.target) nodes.push(linkTo(found.target, renderInline(found.label || found.target, true)));
    else if (address) nodes.push(linkTo(address, [address]));
    else if (found.run) {
      const { opens, closes } = sidesOf(whole, text[index - 1], text[done]);
      const rest = closes ? closeEmphasis(whole, nodes, open) : whole;
      if (rest && opens && open.length < MOST_DEPTH) open.push(nodes.length);
      nodes.push(rest);
    } else nodes.push(found.escaped ?? whole);
  }
  return [...nodes, text.slice(done)].filter(Boolean);
}

// Tables.

const TABLE_TAG = /<(\/?)(table|caption|thead|tbody|tfoot|tr|th|td)(\s[^<>]*)?>/gi;
const ENTITIES = { amp: "&", lt: "<", gt: ">", quot: '"', "#39": "'", "#x27": "'", nbsp: "\u00a0" };

const cellsOf = (row) => row.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
const withBreaks = (text) => text.trim().replace(/<br ?\/?>/gi, "\n");
const scrolling = (table) => element("div", [table], { className: "table", tabIndex: 0 });

function pipeTable(lines, at) {
  if (!lines[at].includes("|") || !lines[at + 1]?.includes("|")) return null;
  const rules = cellsOf(lines[at + 1]).map((rule) => rule.trim());
  if (!rules.every((rule) => /^:?-+:?$/.test(rule))) return null;
  const sides = rules.map((rule) => (rule.endsWith(":") ? (rule.startsWith(":") ? "center" : "right") : ""));
  // A row keeps cells that the heading has no column for.
  const row = (line, tag) => {
    const cell = (text, column) => {
      const content = renderInline(withBreaks(text).replaceAll("\\|", "|"));
      return element(tag, content, sides[column] && { className: sides[column] });
    };
    return element("tr", cellsOf(line).map(cell));
  };
  const end = endOf(lines, at + 2, (line) => !line.includes("|"));
  const body = lines.slice(at + 2, end).map((line) => row(line, "td"));
  return [scrolling(element("table", [element("thead", [row(lines[at], "th")]), element("tbody", body)])), end];
}

// Document models write tables as HTML. Only their grid is rebuilt: any other tag stays text.
function htmlTable(lines, at) {
  if (!/^\s*<table[\s>]/i.test(lines[at])) return null;
  const end = endOf(lines, at, (line) => /<\/table>/i.test(line)) + 1;
  const source = lines.slice(at, end).join("\n");
  const table = element("table");
  const outside = element("p");
  let [row, cell, done] = [null, null, 0];
  const write = (text) => {
    const plain = withBreaks(text).replace(/&(amp|lt|gt|quot|#39|#x27|nbsp);/g, (_, name) => ENTITIES[name]);
    for (const node of renderInline(plain)) (cell ?? outside).append(node);
  };
  for (const { 0: whole, 1: closing, 2: name, 3: attributes = "", index } of source.matchAll(TABLE_TAG)) {
    write(source.slice(done, index));
    done = index + whole.length;
    const tag = name.toLowerCase();
    cell = null;
    if (tag === "tr") row = null;
    if (closing) continue;
    if (tag === "caption") cell = table.createCaption();
    if (tag !== "td" && tag !== "th") continue;
    row ??= table.insertRow();
    cell = row.appendChild(element(tag));
    for (const span of ["colSpan", "rowSpan"]) {
      const count = attributes.match(new RegExp(`\\b${span}=["']?(\\d{1,3})`, "i"));
      if (count) cell[span] = count[1];
    }
  }
  write(source.slice(done));
  const block = scrolling(table);
  if (outside.firstChild) block.append(outside);
  return [block, end];
}

// Blocks. Each reader gives null, or the element that starts at line `at` and the line after its end.

const QUOTE = /^ {0,3}> ?/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const ITEM = /^( {0,3})(?:[-*+]|(\d{1,9})[.)]) +(?=\S)/;

const indentOf = (line) => line.search(/[^ ]|$/);

function endOf(lines, from, isEnd) {
  while (from < lines.length && !isEnd(lines[from])) from += 1;
  return from;
}

function fencedCode(lines, at) {
  const [, indent, fence] = lines[at].match(/^( *)(`{3,}(?=[^`]*$)|~{3,}(?=[^~]*$))/) ?? [];
  if (!fence) return null;
  const closes = (line) => line.trim().startsWith(fence) && !line.trim().replaceAll(fence[0], "");
  const end = endOf(lines, at + 1, closes);
  const code = lines.slice(at + 1, end).map((line) => line.slice(Math.min(indent.length, indentOf(line))));
  return [element("pre", [element("code", [code.join("\n")])], { tabIndex: 0 }), end + 1];
}

function formula(lines, at) {
  const closing = { $$: "$$", "\\[": "\\]" }[lines[at].trim().slice(0, 3)];
  if (!closing) return null;
  const end = endOf(lines, at + 1, (line) => line.includes(closing)) + 1;
  return [element("p", [lines.slice(at, end).join("\n")]), end];
}

function heading(lines, at) {
  const [, marks, text] = lines[at].match(/^ {0,3}(#{1,6}) +(\S.*)/s) ?? [];
  return marks ? [element(`h${marks.length}`, renderInline(text.trim())), at + 1] : null;
}

function rule(lines, at) {
  return RULE.test(lines[at]) ? [element("hr"), at + 1] : null;
}

function quote(lines, at, depth) {
  if (depth >= MOST_DEPTH || !QUOTE.test(lines[at])) return null;
  const end = endOf(lines, at, (line) => !QUOTE.test(line));
  const inside = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return [element("blockquote", renderBlocks(inside, depth + 1)), end];
}

function list(lines, at, depth) {
  const first = depth < MOST_DEPTH && lines[at].match(ITEM);
  if (!first) return null;
  const items = [];
  for (let item = first; item && !item[2] === !first[2] && !RULE.test(lines[at]); item = lines[at]?.match(ITEM)) {
    // Models indent by two spaces whatever the width of the marker.
    const end = endOf(lines, at + 1, (line) => line.trim() && indentOf(line) < item[1].length + 2);
    const rest = lines.slice(at + 1, end).map((line) => line.slice(Math.min(item[0].length, indentOf(line))));
    const blocks = renderBlocks([lines[at].slice(item[0].length), ...rest], depth + 1);
    items.push(element("li", blocks, item[2] && { value: item[2] }));
    at = end;
  }
  return [element(first[2] ? "ol" : "ul", items), at];
}

const BLOCK_READERS = [fencedCode, formula, heading, rule, quote, htmlTable, list, pipeTable];

function renderBlocks(lines, depth) {
  const blocks = [];
  let paragraph = [];
  const endParagraph = () => {
    if (paragraph.length) blocks.push(element("p", renderInline(paragraph.join("\n"))));
    paragraph = [];
  };
  for (let at = 0; at < lines.length; ) {
    const [block, end] = BLOCK_READERS.reduce((read, reader) => read ?? reader(lines, at, depth), null) ?? [];
    if (block || !lines[at].trim()) endParagraph();
    else paragraph.push(lines[at]);
    if (block) blocks.push(block);
    at = end ?? at + 1;
  }
  endParagraph();
  return blocks;
}

function renderMarkdown(text) {
  const blocks = renderBlocks(text.trim().split(/\r?\n/), 0);
  for (const block of blocks) block.dir = "auto";
  return blocks;
}
