// The token inspector, and selecting a round of the timeline.
const HOVER_MS = 450;
let inspected = null; // { turn, index, pinned, text }
let hoverTimer;

const tokensSelector = (turn, indices) =>
  indices.map((index) => `[data-turn="${turn}"] [data-token="${index}"]`).join(",");

// Marks are style rules, not classes: the stream replaces a span that differs from what it sent.
function marker(declarations) {
  const style = document.head.appendChild(document.createElement("style"));
  return (selector) => (style.textContent = selector ? `${selector}{${declarations}}` : "");
}
const markInspected = marker("outline:2px solid var(--dl-accent)");
const markRoundTokens = marker("background:color-mix(in srgb,var(--dl-mark) 38%,transparent)!important");
const markRoundBar = marker("background:var(--dl-line);outline:1px solid var(--dl-text)");

function closeInspector() {
  if (byId("inspector").contains(document.activeElement)) inspected?.text.focus({ preventScroll: true });
  inspected = null;
  byId("inspector").hidden = true;
  markInspected("");
}

function placeInspector() {
  const span = inspected && document.querySelector(tokensSelector(inspected.turn, [inspected.index]));
  if (!span) return closeInspector();
  const [card, at] = [byId("inspector"), span.getBoundingClientRect()];
  const [roomAbove, roomBelow] = [at.top - 16, innerHeight - at.bottom - 16];
  // A card that was clicked open can be scrolled, so it need never cover its token.
  card.style.maxHeight = inspected.pinned ? Math.min(Math.max(roomAbove, roomBelow), innerHeight - 16) + "px" : "";
  const goesBelow = card.offsetHeight < roomBelow || roomAbove < roomBelow;
  const top = goesBelow ? at.bottom + 8 : at.top - 8 - card.offsetHeight;
  card.style.top = Math.max(8, Math.min(top, innerHeight - 8 - card.offsetHeight)) + "px";
  card.style.left = Math.max(8, Math.min(at.left - 40, innerWidth - 8 - card.offsetWidth)) + "px";
}

async function inspect(span, pinned) {
  clearTimeout(hoverTimer);
  if (document.body.classList.contains("dl-unmarked") || !span.isConnected) return;
  const turn = span.closest("article").dataset.turn;
  const wanted = (inspected = { turn, index: span.dataset.token, pinned, text: span.closest(".dl-reply") });
  const answer = await ask("token", { turn: wanted.turn, index: wanted.index });
  if (!answer || inspected !== wanted) return;
  const hadFocus = byId("inspector").contains(document.activeElement);
  Object.assign(byId("inspector"), { innerHTML: answer.html, hidden: false });
  Object.assign(byId("inspector").dataset, { of: wanted.turn, index: wanted.index, pinned });
  markInspected(tokensSelector(wanted.turn, [wanted.index]));
  placeInspector();
  // The user may have gone on to type while the server answered.
  if (pinned && (hadFocus || wanted.text.contains(document.activeElement))) byId("inspector").focus({ preventScroll: true });
}

// A move, not a mouseover: text that streams in under a resting pointer is no question.
let hovered = null;
document.addEventListener("mousemove", (event) => {
  const span = event.buttons ? null : event.target.closest?.("article [data-token]");
  if (span === hovered || inspected?.pinned) return;
  hovered = span;
  clearTimeout(hoverTimer);
  if (span) hoverTimer = setTimeout(inspect, inspected ? 60 : HOVER_MS, span, false);
  else if (inspected) closeInspector();
});
function tokenAfter(rejected) {
  while (rejected?.matches("[data-rejected]")) rejected = rejected.nextElementSibling;
  return rejected;
}
on("click", "body", (_, { target }) => {
  const span = target.closest("article [data-token]") ?? tokenAfter(target.closest("[data-rejected]"));
  if (span && !target.closest("a") && getSelection().isCollapsed) inspect(span, true);
  else if (inspected && !target.closest("#inspector")) closeInspector();
});
on("click", "#close-inspector", closeInspector);
scroller.addEventListener("scroll", () => inspected && placeInspector());
onPatch("order", () => inspected && closeInspector());

function stepped(items, current, event) {
  const at = items.indexOf(current);
  const to = { ArrowRight: at + 1, ArrowLeft: at < 0 ? items.length - 1 : at - 1, Home: 0, End: items.length - 1 }[event.key];
  if (to === undefined || event.shiftKey || event.altKey || event.ctrlKey || event.metaKey) return null;
  event.preventDefault();
  items[to]?.scrollIntoView({ block: "nearest", inline: "nearest" });
  return items[to];
}

// Markdown can split a token over several spans.
function firstSpans(within) {
  const spans = [...within.querySelectorAll("[data-token]")];
  return spans.filter((span, at) => span.dataset.token !== spans[at - 1]?.dataset.token);
}

function stepThroughTokens(text, event) {
  const firsts = firstSpans(text);
  const current = inspected?.text === text && firsts.find((span) => span.dataset.token === inspected.index);
  const next = stepped(firsts, current, event);
  if (next) inspect(next, true);
}
on("keydown", ".dl-reply", stepThroughTokens);
on("keydown", "#inspector", (_, event) => {
  if (event.key === "Tab") closeInspector(); // so that it moves on from the reply
  else stepThroughTokens(inspected.text, event);
});

let selectedRound = null; // { turn, number }
async function selectRound(bar) {
  for (const caption of turns.querySelectorAll(".dl-round")) caption.textContent = "";
  const article = bar?.closest("article");
  const wanted = (selectedRound = bar && { turn: article.dataset.turn, number: bar.dataset.round });
  const answer = wanted && (await ask("round", wanted));
  if (wanted !== selectedRound) return;
  markRoundBar(answer && `[data-turn="${wanted.turn}"] [data-round="${wanted.number}"]`);
  markRoundTokens(answer && tokensSelector(wanted.turn, answer.tokens));
  if (answer) article.querySelector(".dl-round").textContent = bar.title;
}
const isSelected = (bar) =>
  selectedRound?.number === bar.dataset.round && selectedRound.turn === bar.closest("article").dataset.turn;

on("click", "[data-round]", (bar) => selectRound(isSelected(bar) ? null : bar));
on("keydown", ".dl-timeline", (strip, event) => {
  const bars = [...strip.querySelectorAll("[data-round]")];
  const next = stepped(bars, bars.find(isSelected), event);
  if (next) selectRound(next);
});

on("keydown", "body", (_, event) => {
  if (event.key !== "Escape" || !(inspected?.pinned || selectedRound)) return;
  event.preventDefault();
  if (inspected) closeInspector();
  else selectRound(null);
});
