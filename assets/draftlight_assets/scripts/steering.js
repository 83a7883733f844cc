// Continuing a reply from another token, and finding the tokens of which the model was least sure.
import { act } from "./composer.js";
import { byId, messageBox, on } from "./dom.js";
import { closeInspector, firstSpans, inspect, inspected } from "./inspector.js";
import { toggleSetting } from "./settings.js";
import { stopFollowing } from "./transcript.js";

const LEAST_SURE_SHARE = 0.1;
const LEAST_SURE_COUNT = 5; // at the least

function branch(/** @type {Fields} */ choice) {
  const { of: turn, index } = byId("inspector").dataset; // the card on show, though the next be on its way
  closeInspector();
  messageBox().focus();
  act({ name: "branch", turn, index: Number(index), ...choice });
}
on("click", "#inspector [data-option]", (button) => branch({ option: Number(button.dataset.option) }));
on("submit", "#own-token", (form, event) => {
  event.preventDefault();
  branch({ text: form.elements[0].value });
});

const hasModifier = (event) => event.altKey || event.ctrlKey || event.metaKey;
on("keydown", "#inspector", (card, event) => {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  const options = [...card.querySelectorAll("[data-option], input")];
  if (!step || hasModifier(event) || !options.length) return;
  event.preventDefault();
  const at = options.indexOf(document.activeElement);
  options.at(at < 0 ? Math.min(step, 0) : (at + step) % options.length).focus();
});

const toggleShading = () => toggleSetting("unsure");
on("click", "#shade-unsure", toggleShading);
on("click", "#unshade", () => {
  toggleShading();
  messageBox().focus();
});

const doubtOf = (span) => Number(span.style.getPropertyValue("--doubt"));
const indexOf = (span) => Number(span.dataset.token);

// Goes through a reply's least sure tokens in the order of the text, where a wrong fact's start comes first.
function jumpToUnsure(text, step) {
  const spans = firstSpans(text);
  const count = Math.max(LEAST_SURE_COUNT, Math.round(LEAST_SURE_SHARE * spans.length));
  const leastSure = spans.filter(doubtOf).sort((a, b) => doubtOf(b) - doubtOf(a)).slice(0, count);
  leastSure.sort((a, b) => step * (indexOf(a) - indexOf(b)));
  const isAhead = (span) => inspected?.text === text && step * (indexOf(span) - Number(inspected.index)) > 0;
  const next = leastSure.find(isAhead) ?? leastSure[0];
  if (!next) return;
  stopFollowing();
  if (!byId("inspector").contains(document.activeElement)) text.focus({ preventScroll: true });
  next.scrollIntoView({ block: "nearest", inline: "nearest" });
  inspect(next);
}
on("keydown", "#transcript .dl-reply, #inspector", (place, event) => {
  const key = event.key.toLowerCase();
  if (hasModifier(event) || event.target.matches("input") || !["u", "n", "p"].includes(key)) return;
  event.preventDefault();
  if (key === "u") toggleShading();
  else jumpToUnsure(place.id === "inspector" ? inspected.text : place, key === "n" ? 1 : -1);
});
