// A token's hint and card, and selecting a round of the timeline.
import { byId, create, on } from "./dom.js";
import { ask } from "./requests.js";
import { onPatch } from "./stream.js";
import { scroller, turns } from "./transcript.js";

const HOVER_MS = 450;
/** @type {{ turn: string, index: string, text: HTMLElement } | null} */
export let inspected = null;
let hoverTimer;

const tokensSelector = (turn, indices) =>
  indices.map((index) => `[data-turn="${turn}"] [data-token="${index}"]`).join(",");

// Marks are style rules, not classes: the stream replaces a span that differs from what it sent.
function marker(declarations) {
  const style = document.head.appendChild(create("style"));
  return (selector) => (style.textContent = selector ? `${selector}{${declarations}}` : "");
}
const markInspected = marker("outline:2px solid var(--dl-accent)");
const markRoundTokens = marker("background:color-mix(in srgb,var(--dl-mark) 38%,transparent)!important");
const markRoundBar = marker("outline:1px solid var(--dl-text)");

export function closeInspector() {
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
  // The card can be scrolled, so it need never cover its token.
  card.style.maxHeight = `${Math.min(Math.max(roomAbove, roomBelow), innerHeight - 16)}px`;
  const goesBelow = card.offsetHeight < roomBelow || roomAbove < roomBelow;
  const top = goesBelow ? at.bottom + 8 : at.top - 8 - card.offsetHeight;
  moveTo(card, at.left - 40, top);
}

/** @type {(box: HTMLElement, left: number, top: number) => void} */
function moveTo(box, left, top) {
  box.style.top = `${Math.max(8, Math.min(top, innerHeight - 8 - box.offsetHeight))}px`;
  box.style.left = `${Math.max(8, Math.min(left, innerWidth - 8 - box.offsetWidth))}px`;
}

const canInspect = (/** @type {Element} */ span) => span.isConnected && !document.body.classList.contains("dl-unmarked");
const tokenOf = (/** @type {Element} */ span) => ({ turn: span.closest("article").dataset.turn, index: span.dataset.token });

export async function inspect(/** @type {Element} */ span) {
  hover(null);
  if (!canInspect(span)) return;
  const wanted = { ...tokenOf(span), text: span.closest(".dl-reply") };
  inspected = wanted;
  span.closest("details")?.toggleAttribute("data-touched", true);
  const answer = await ask("token", tokenOf(span));
  if (!answer || inspected !== wanted) return;
  const hadFocus = byId("inspector").contains(document.activeElement);
  Object.assign(byId("inspector"), { innerHTML: answer.html, hidden: false });
  Object.assign(byId("inspector").dataset, { of: wanted.turn, index: wanted.index });
  markInspected(tokensSelector(wanted.turn, [wanted.index]));
  placeInspector();
  // The user may have gone on to type while the server answered.
  if (hadFocus || wanted.text.contains(document.activeElement)) byId("inspector").focus({ preventScroll: true });
}

let hovered = null;
function hover(/** @type {Element} */ span) {
  if (span === hovered) return;
  hovered = span;
  clearTimeout(hoverTimer);
  if (span) hoverTimer = setTimeout(hint, byId("hint").hidden ? HOVER_MS : 60, span);
  byId("hint").hidden = true;
}

async function hint(/** @type {Element} */ span) {
  const answer = canInspect(span) && (await ask("token", tokenOf(span)));
  if (!answer || span !== hovered) return;
  const at = span.getBoundingClientRect();
  Object.assign(byId("hint"), { textContent: `${answer.line} Click for why.`, hidden: false });
  moveTo(byId("hint"), at.left - 20, at.top - 6 - byId("hint").offsetHeight);
}
// A move, not a mouseover: text that streams in under a resting pointer is no question.
on("mousemove", "body", (_, { buttons, target }) => hover(buttons || inspected ? null : target.closest("#transcript [data-token]")));

function tokenAfter(rejected) {
  while (rejected?.matches("[data-rejected]")) rejected = rejected.nextElementSibling;
  return rejected;
}
on("click", "body", (_, { target }) => {
  const span = target.closest("#transcript [data-token]") ?? tokenAfter(target.closest("#transcript [data-rejected]"));
  if (span && !target.closest("a") && getSelection().isCollapsed) inspect(span);
  else if (inspected && !target.closest("#inspector")) closeInspector();
});
on("click", "#close-inspector", closeInspector);
scroller.addEventListener("scroll", () => (inspected ? placeInspector() : hover(null)));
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
export function firstSpans(within) {
  const spans = [...within.querySelectorAll("[data-token]")];
  return spans.filter((span, at) => span.dataset.token !== spans[at - 1]?.dataset.token);
}

function stepThroughTokens(text, event) {
  const firsts = firstSpans(text);
  const current = inspected?.text === text && firsts.find((span) => span.dataset.token === inspected.index);
  const next = stepped(firsts, current, event);
  if (next) inspect(next);
}
on("keydown", "#transcript .dl-reply", stepThroughTokens);
on("keydown", "#inspector", (_, event) => {
  if (event.key === "Tab") closeInspector(); // so that it moves on from the reply
  else if (!event.target.matches("input")) stepThroughTokens(inspected.text, event);
});

let selectedRound = null; // { turn, number }
async function selectRound(bar) {
  for (const caption of turns.querySelectorAll(".dl-round")) caption.textContent = "";
  const article = bar?.closest("article");
  const wanted = bar && { turn: article.dataset.turn, number: bar.dataset.round };
  selectedRound = wanted;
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
  if (event.key !== "Escape" || !(inspected || selectedRound)) return;
  event.preventDefault();
  if (inspected) closeInspector();
  else selectRound(null);
});
