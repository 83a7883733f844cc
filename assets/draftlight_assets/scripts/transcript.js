// Applies the server's patches to the chat.
import { byId, create, on, show } from "./dom.js";
import { onPatch } from "./stream.js";

export const scroller = document.querySelector(".dl-scroll");
export const turns = document.querySelector(".dl-turns");
export const articleOf = (/** @type {string} */ id) => [...turns.children].find((article) => article.dataset.turn === id);

// The view follows the reply until the user scrolls up, and again once they are back at the bottom.
let following = true;
let lastTop = 0;
export function stopFollowing() {
  following = false;
}
scroller.addEventListener("scroll", () => {
  const atBottom = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;
  following = atBottom || (following && scroller.scrollTop >= lastTop);
  lastTop = scroller.scrollTop;
});
// The wheel turns before the view moves, and a patch could pull it back in between.
scroller.addEventListener("wheel", (event) => (following &&= !(event.deltaY < 0 && scroller.scrollTop)), { passive: true });
const follower = new ResizeObserver(() => {
  if (following && turns.children.length) scroller.scrollTop = scroller.scrollHeight;
});
follower.observe(turns);
follower.observe(scroller);

// Browsers keep the view in place as text is added above it, but not at the very top.
function holdInPlace(article) {
  const before = article.getBoundingClientRect().top;
  requestAnimationFrame(() => (scroller.scrollTop += article.getBoundingClientRect().top - before));
}

onPatch("order", (ids) => {
  const endsAnew = ids.at(-1) !== turns.lastElementChild?.dataset.turn;
  following ||= endsAnew;
  if (!endsAnew && ids.length > turns.children.length) holdInPlace(turns.firstElementChild);
  for (const article of [...turns.children]) if (!ids.includes(article.dataset.turn)) article.remove();
  ids.forEach((id, index) => {
    if (turns.children[index]?.dataset.turn === id) return;
    const article = document.importNode(byId("turn").content.firstElementChild, true);
    article.dataset.turn = id;
    turns.insertBefore(article, turns.children[index] ?? null);
  });
  document.body.classList.toggle("dl-chatting", ids.length > 0);
});

function changePieces(part, [length, pieces]) {
  while (part.children.length > length) part.lastElementChild.remove();
  while (part.children.length < length) part.append(create("div"));
  for (const [place, html] of Object.entries(pieces)) show(part.children[place], html);
}

// A piece of a reply is an opening tag, a closing tag or whole elements (ui/markup/render.py).
const piecesOf = new WeakMap();
function changeText(part, [kept, pieces]) {
  const shown = piecesOf.get(part) ?? [];
  piecesOf.set(part, shown);
  // A new connection sends everything again. What is there already stays, and so does a selection in it.
  let same = 0;
  while (same < pieces.length && shown[kept + same]?.html === pieces[same]) same++;
  for (const { nodes } of shown.splice(kept + same)) for (const node of nodes) node.remove();
  const template = create("template");
  let parent = shown.at(-1)?.parent ?? part;
  for (const html of pieces.slice(same)) {
    let nodes = [];
    if (html.startsWith("</")) parent = parent.parentNode;
    else {
      template.innerHTML = html;
      nodes = [...template.content.childNodes];
      parent.append(template.content);
      if (!html.includes("</") && !html.endsWith("/>")) parent = nodes[0];
    }
    shown.push({ html, nodes, parent });
  }
}

onPatch("turns", (changes) => {
  for (const [id, parts] of Object.entries(changes)) {
    const article = articleOf(id);
    for (const [name, change] of Object.entries(parts)) {
      const apply = name === "thought" || name === "reply" ? changeText : changePieces;
      apply(article.querySelector(`[data-part=${name}]`), change);
    }
    if (parts.thought || parts.reply) foldReasoning(article);
    if (parts.scale) scaleTimeline(article.querySelector(".dl-rounds"));
    // A change of setting is a question about speed, which the timeline answers.
    if (parts.stretches?.[0]) unfold(article.querySelector(".dl-more"), true);
  }
});

function scaleTimeline(rounds) {
  for (const name of ["most", "longest", "rounds"]) {
    rounds.style.setProperty(`--${name}`, rounds.querySelector(`[data-${name}]`)?.dataset[name] ?? "");
  }
}

function unfold(fold, /** @type {boolean} */ isOpen) {
  if (!fold.hasAttribute("data-touched")) fold.open = isOpen;
}
on("click", "article summary", (summary) => summary.parentNode.toggleAttribute("data-touched", true));

// It is open while it is all there is, unless the user has had a say or has inspected it.
function foldReasoning(article) {
  const fold = article.querySelector(".dl-thinking");
  const [thinks, answers] = ["thought", "reply"].map((name) => article.querySelector(`[data-part=${name}]`).hasChildNodes());
  if (!thinks) return;
  fold.hidden = false;
  fold.lastElementChild.className = "dl-reply";
  unfold(fold, !answers);
}

// The legend explains a chosen token only while there is one. Such a reply comes with a change of order.
onPatch("order", () =>
  queueMicrotask(() => document.body.classList.toggle("dl-steered", Boolean(turns.querySelector("[data-origin=chosen]")))),
);

onPatch("earlier", (count) => {
  Object.assign(byId("earlier"), { hidden: !count, textContent: `Show earlier messages (${2 * count})` });
});
onPatch("banner", (html) => show(document.querySelector(".dl-banner"), html));
for (const id of ["model", "context"]) onPatch(id, (html) => show(byId(id), html));
onPatch("busy", (busy) => document.body.classList.toggle("dl-busy", busy));
