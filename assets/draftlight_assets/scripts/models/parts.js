// What the sections of the Models panel share (ui/routes/models.py). Names reach the page only as text nodes.
import { byId, create } from "../dom.js";
import { answerTo, answerToJson } from "../requests.js";

export const panel = byId("models-panel");

export function make(tag, className, ...children) {
  const node = create(tag, className ? { className } : {});
  node.append(...children.filter(Boolean));
  return node;
}
// The second click of a double click is ignored, since another button may have moved under it.
export function button(label, action, className) {
  const onclick = (event) => event.detail < 2 && action();
  return Object.assign(make("button", className, label), { type: "button", onclick });
}
export const line = (className, text, ...actions) => make("div", `dl-line ${className}`, make("span", "", text), ...actions);
export const errorNote = (text, ...actions) => line("dl-note dl-error", text, ...actions);
export const badge = (text, kind = "") => make("span", `dl-badge ${kind}`, text);
export const detail = (...facts) => make("p", "", facts.filter(Boolean).join(" · "));
export const samePair = (one, other) => one?.model === other.model && one?.draft === other.draft;

// `key` tells the row from the others when its list is drawn again.
export function row(key, title, badges, details, ...actions) {
  const heading = make("div", "dl-row-title", Object.assign(make("b", "", title), { title: key }), ...badges);
  const item = make("li", "", make("div", "dl-row-text", heading, ...details), make("div", "dl-row-actions", ...actions));
  item.dataset.model = key;
  item.tabIndex = -1;
  // Out of context, as a screen reader lists them, the buttons of all rows would sound the same.
  for (const each of item.querySelectorAll("button")) each.setAttribute("aria-description", title);
  return item;
}

// Replaces a list's rows. The keyboard's focus stays on the same control, or else in the same row.
export function fill(list, rows) {
  const focused = list.contains(document.activeElement) ? document.activeElement : null;
  const key = focused?.closest("li").dataset.model;
  list.replaceChildren(...rows);
  if (!focused) return;
  const item = rows.find((each) => each.dataset.model === key) ?? rows[0];
  const controls = [...(item?.querySelectorAll(focused.tagName) ?? [])];
  const same = controls.find((each) => each.tagName === "SELECT" || each.textContent === focused.textContent);
  (same ?? item ?? byId("close-models")).focus({ preventScroll: true });
}

// Says why a pair is too large, and what would make it fit.
export const tooLarge = (pair) => !pair.fits && make("p", "dl-caution", [pair.memory, pair.smaller?.words].filter(Boolean).join(". "));

// Draws how full the card and main memory would be, above the predicted speed.
export function placement(pair) {
  if (!pair?.placement) return null;
  const bars = pair.placement.bars.flatMap(({ name, share, words, on_host }) => {
    const bar = make("i", on_host ? "dl-host" : "");
    bar.style.setProperty("--full", `${100 * share}%`);
    return [make("span", "", name), bar, make("span", "", words)];
  });
  return make("div", "dl-placement", ...bars, detail(pair.placement.words));
}

export const ask = (/** @type {string} */ route, body = null) => (body ? answerToJson(`models${route}`, body) : answerTo(`models${route}`));

// Gives a function that asks and shows the answer, unless it has been called again meanwhile.
export function latestOnly(route, show) {
  let latest = 0;
  return async (body) => {
    const turn = ++latest;
    const answer = await ask(route, body);
    if (turn === latest) show(answer);
  };
}
