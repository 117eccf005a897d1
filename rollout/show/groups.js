// The groups, their filters and their transcripts. A group is drawn when it is opened, and all text is set as text.
"use strict";

const PAGE_GROUPS = 25;
const FOLDED_CHARACTERS = 900;
const FOLDED_LINES = 14;
const FOLDED_TOKENS = 2000;
const EAGER_TOKENS = 4000;
const MARKER = /(<\|(?:im_start|start_header_id)\|>\w*|<\|[^\s<>]{1,30}\|>)/;
const MOST_HIGHLIGHTS = 50;

const form = byId("filters");
const latestFirst = data.groups.toReversed();
const rewards = data.groups.flatMap((group) => group.runs.map((run) => run.reward)).filter((each) => each !== null);
const [lowest, highest] = [Math.min, Math.max].map((pick) => rewards.reduce((a, b) => pick(a, b), rewards[0]));
const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const textOf = (block) => (block.pieces ? (block.joined ??= block.pieces.join("")) : data.texts[block.text]);
const promptOf = (leaf) => leaf.blocks.filter((block) => block.source === "prompt");

let filter, matching, listed, eagerTokens;

// A group of long agents has a million tokens. Past the first few, a block gets its colours when it comes into view.
const whenSeen = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) target.colour();
});

function readFilter() {
  const number = (name) => (form[name].value === "" ? null : Number(form[name].value));
  const within = (low, high) => (value) =>
    (low === null && high === null) || (value !== null && value >= (low ?? value) && value <= (high ?? value));
  const [inSteps, inRewards] = [within(number("first"), number("last")), within(number("least"), number("most"))];
  const [fate, writer, text] = [form.fate.value, number("writer"), form.text.value];
  const pattern = text && new RegExp(text.replace(/[.*+?^${}()|[\]\\]/g, "\\$&"), "gi");
  const has = (string) => Boolean(pattern && string) && string.search(pattern) >= 0;
  const inTexts = data.texts.map(has);
  const inBlock = (block) => Boolean(pattern) && (block.pieces ? has(textOf(block)) : inTexts[block.text]);
  const leaf = (run, own) =>
    inRewards(run.reward) &&
    (!pattern || [run.id, own.error, own.metadata, own.text, ...own.facts].some(has) || own.blocks.some(inBlock));
  const group = (own) =>
    inSteps(own.place) &&
    (!fate || own.fate === fate) &&
    (writer === null || own.writer === writer) &&
    own.runs.some((run) => run.leaves.some((each) => leaf(run, each)));
  return { pattern, has, inBlock, leaf, group };
}

/** One span for each token, with a mark where the sample was resumed. */
function tokenSpans(block, leaf, most) {
  const versions = block.versions.flatMap(([version, length]) => Array(length).fill(version));
  const resumes = new Map(leaf.resumes.map(([index, ...rest]) => [index, rest]));
  const spans = document.createDocumentFragment();
  block.pieces.slice(0, most).forEach((piece, at) => {
    if (resumes.has(block.start + at)) {
      const [cause, recomputed] = resumes.get(block.start + at);
      spans.appendChild(make("i", "resume")).title = `${cause}, KV ${recomputed ? "recomputed" : "kept"}`;
    }
    const span = spans.appendChild(make("span", `v${versions[at] % 6}`, piece));
    span.title = `token ${block.start + at}: version ${versions[at]}, logprob ${block.logprobs[at] ?? "not finite"}`;
    shade(span, block.logprobs[at] ?? -Infinity);
  });
  return spans;
}

function dimMarkers(text) {
  return make("div", "", text.split(MARKER).map((part, at) => (at % 2 ? make("i", "marker", part) : part)));
}

function shade(span, logprob) {
  span.style.setProperty("--surprise", `${Math.round(75 * (1 - Math.exp(logprob / 3)))}%`);
  return span;
}

/** A long block shows its start and a button for the rest, unless it has the text that is searched for. */
function drawBlock(block, leaf) {
  const text = textOf(block).replace(/^\n+|\n+$/g, "");
  const body = make("div", "tokens");
  const heading = make("h4", "", make("b", "", block.label), (block.facts ?? []).map((fact) => ` · ${fact}`));
  const element = make("div", `block ${block.source}`, heading, body);
  element.dataset.role = block.role;
  const start = text.slice(0, FOLDED_CHARACTERS).split("\n", FOLDED_LINES).join("\n");
  const isLong = block.pieces ? block.pieces.length > FOLDED_TOKENS : text.length > start.length + 200;
  let isFolded = isLong && !filter.inBlock(block);
  const fill = () => {
    whenSeen.unobserve(body);
    body.replaceChildren(
      block.pieces ? tokenSpans(block, leaf, isFolded ? FOLDED_TOKENS : Infinity) : dimMarkers(isFolded ? `${start} …` : text),
    );
    highlight(body);
  };
  if (block.pieces && (eagerTokens -= block.pieces.length) < 0) {
    body.append(isFolded ? block.pieces.slice(0, FOLDED_TOKENS).join("") : textOf(block));
    highlight(body);
    whenSeen.observe(Object.assign(body, { colour: fill }));
  } else fill();
  if (isFolded) {
    const more = button(`Show all ${count(block.pieces?.length ?? block.tokens, "token")}`, () => {
      isFolded = false;
      fill();
      more.remove();
    });
    element.append(more);
  }
  element.classList.toggle("found", filter.inBlock(block));
  return element;
}

function button(text, onclick) {
  return Object.assign(make("button", "", text), { onclick });
}

function fold(title, isOpen, children) {
  const element = make("details", "fold", make("summary", "", title), children);
  element.open = isOpen;
  return element;
}

/** `common` is how many of its first blocks the whole group has, which are drawn above it. */
function drawLeaf(run, leaf, common) {
  const [, reward, parts] = leaf.reward.match(/^([^(]*)(?:\((.*)\))?$/s);
  const header = make(
    "header", "",
    make("span", "reward", reward),
    make("b", "", `Trajectory ${leaf.number}`),
    make("span", "muted", leaf.facts.join(" · ")),
    parts && make("span", "muted", `reward of ${parts}`),
  );
  const article = make("article", "", header, leaf.error && make("p", "error", leaf.error));
  if (sum(leaf.blocks.slice(common).map((block) => textOf(block).length)) > FOLDED_CHARACTERS) {
    const widen = () => {
      article.classList.toggle("wide");
      article.scrollIntoView({ block: "nearest", inline: "nearest" });
    };
    const toEnd = () => article.lastChild.scrollIntoView({ block: "nearest" });
    header.append(button("Wide or narrow", widen), button("Go to its end", toEnd));
  }
  article.classList.toggle("fork", leaf !== run.leaves[0]);
  article.classList.toggle("unmatched", !filter.leaf(run, leaf));
  const about = [run.id && `run ${run.id}`, leaf.metadata].filter(Boolean).join("\n");
  if (about) article.append(fold("Run id and metadata", filter.has(about), make("div", "tokens", about)));
  if (leaf.text) article.append(fold("Its stored text", true, make("div", "tokens", leaf.text)));
  for (const url of leaf.images.map((index) => data.texts[index]).filter(Boolean)) {
    Object.assign(article.appendChild(make("img")), { src: url, alt: "An image that the model saw" });
  }
  const blocks = leaf.blocks.slice(common);
  const shared = blocks.splice(0, blocks.findLastIndex((block) => block.source === "shared") + 1);
  if (shared.length) {
    const title = `${count(sum(shared.map((block) => block.tokens ?? block.pieces.length)), "token")} before the fork`;
    article.append(fold(title, shared.some(filter.inBlock), shared.map((block) => drawBlock(block, leaf))));
  }
  for (const block of blocks) article.append(drawBlock(block, leaf));
  return article;
}

function drawGroup(group) {
  const leaves = group.runs.flatMap((run) => run.leaves.map((leaf) => [run, leaf]));
  const prompt = promptOf(leaves[0][1]);
  const differs = prompt.findIndex((block, at) => leaves.some(([, leaf]) => leaf.blocks[at]?.text !== block.text));
  const common = differs < 0 ? prompt.length : differs;
  const versions = leaves.flatMap(([, leaf]) => leaf.blocks.flatMap((block) => block.versions ?? []));
  const distinct = [...new Set(versions.map(([version]) => version))].sort((a, b) => a - b);
  const isMatch = (run) => run.leaves.some((leaf) => filter.leaf(run, leaf));
  const matchesFirst = leaves.toSorted(([a], [b]) => isMatch(b) - isMatch(a));
  return make(
    "div", "",
    prompt.slice(0, common).map((block) => drawBlock(block)),
    make(
      "div", "above",
      make("p", "legend version", distinct.map((version) => make("span", `v${version % 6}`, `version ${version}`))),
      make("p", "legend logprob", [0, -0.5, -1, -2, -4, -8].map((each) => shade(make("span", "", `logprob ${each}`), each))),
      leaves.some(([, leaf]) => leaf.resumes.length) && make("p", "legend", make("i", "resume"), "resumed"),
      leaves.length > 3 && make("p", "legend muted", `${leaves.length} trajectories side by side →`),
    ),
    make("div", "leaves", matchesFirst.map(([run, leaf]) => drawLeaf(run, leaf, common))),
    group.left_out && make("p", "muted", `${group.left_out.toLocaleString("en")} more trajectories of this group are left out.`),
  );
}

function chip(run) {
  if (run.end) return make("span", `chip ${run.end}`, run.end);
  if (run.reward === null) return null;
  const element = make("span", "chip", String(Number(run.reward.toPrecision(3))));
  element.style.setProperty("--share", `${highest > lowest ? (60 * (run.reward - lowest)) / (highest - lowest) : 0}%`);
  return element;
}

function listGroup(group) {
  const prompt = promptOf(group.runs[0].leaves[0]);
  const question = prompt.findLast((block) => block.role === "user") ?? prompt.at(-1);
  const excerpt = question ? textOf(question).slice(0, 400).split(MARKER).filter((_, at) => at % 2 === 0).join(" ") : "";
  const facts = [data.writers.length > 1 && data.writers[group.writer], `prompt ${group.prompt}`];
  if (group.staleness !== null) facts.push(`staleness ${group.staleness}`);
  const element = make("details", "group", make(
    "summary", "",
    make("b", "", group.label),
    group.fate && make("span", `badge ${group.fate}`, group.fate),
    make("span", "muted", facts.filter(Boolean).join(" · ")),
    make("span", "", group.runs.slice(0, 16).map(chip), group.runs.length > 16 && "…"),
    make("span", "muted", excerpt),
  ));
  element.ontoggle = () => element.open && openGroup(element, group);
  byId("group-list").append(element);
}

function openGroup(element, group) {
  element.open = true;
  if (element.children.length > 1) return;
  eagerTokens = EAGER_TOKENS;
  element.append(drawGroup(group));
  for (const article of element.querySelectorAll("article")) {
    const found = article.querySelector(".found");
    if (found) article.scrollTop = found.offsetTop - article.firstChild.offsetHeight - 8;
  }
}

/** A match may span tokens, so it is found in the whole text and then placed among the text nodes. */
function highlight(body) {
  if (!filter.pattern || !CSS.highlights) return;
  const found = CSS.highlights.get("found");
  const walker = document.createTreeWalker(body, NodeFilter.SHOW_TEXT);
  let [node, offset] = [walker.nextNode(), 0];
  const place = (index) => {
    while (offset + node.length < index) [offset, node] = [offset + node.length, walker.nextNode()];
    return [node, index - offset];
  };
  for (const match of [...body.textContent.matchAll(filter.pattern)].slice(0, MOST_HIGHLIGHTS)) {
    const [[startContainer, startOffset], [endContainer, endOffset]] = [match.index, match.index + match[0].length].map(place);
    found.add(new StaticRange({ startContainer, startOffset, endContainer, endOffset }));
  }
}

function listMore(upTo = listed + PAGE_GROUPS) {
  matching.slice(listed, upTo).forEach(listGroup);
  listed = Math.min(Math.max(listed, upTo), matching.length);
  byId("more").hidden = listed === matching.length;
  byId("more").textContent = `Show more of the other ${count(matching.length - listed, "group")}`;
}

function goToGroup(group) {
  const place = matching.indexOf(group);
  listMore(place + 1);
  const element = byId("group-list").children[place];
  openGroup(element, group);
  element.scrollIntoView();
}

function applyFilter() {
  filter = readFilter();
  matching = latestFirst.filter(filter.group);
  listed = 0;
  CSS.highlights?.set("found", new Highlight());
  byId("count").textContent = `${matching.length.toLocaleString("en")} of the ${count(data.groups.length, "group")} on this page, latest first`;
  whenSeen.disconnect();
  byId("group-list").replaceChildren();
  listMore();
  if (matching.length) openGroup(byId("group-list").firstChild, matching[0]);
  else if (byId("left-out").children.length) byId("group-list").append(make("p", "muted", "None here. The page leaves groups out, as its top says."));
  drawRuns(matching, goToGroup);
}

function goToStep(row) {
  form.first.value = steps.first[row] ?? "";
  form.last.value = steps.last[row] ?? "";
  form.writer.value = data.writers.length > 1 ? steps.writer[row] : "";
  applyFilter();
  byId("groups").scrollIntoView();
}

let typing;
form.oninput = form.onreset = (event) => {
  if (event.target.id === "colour") return;
  clearTimeout(typing);
  typing = setTimeout(() => {
    applyFilter();
    byId("colour").onchange();
  }, 150);
};
form.onsubmit = (event) => event.preventDefault();
byId("more").onclick = () => listMore();
byId("colour").onchange = () => (document.body.dataset.colour = byId("colour").value);
byId("colour").onchange();
drawByStep(goToStep);
drawTime(goToStep);
drawRunning();
applyFilter();
