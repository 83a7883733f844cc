// Says why something was refused, in front of whatever is open, for as long as it holds.
import { byId, on } from "./dom.js";
import { coveringPanel, focusFront } from "./panels.js";

let problemCause = null;

export function showProblem(/** @type {string} */ text, cause = null) {
  problemCause = cause;
  byId("problem").firstElementChild.textContent = text;
  byId("problem").hidden = !text;
  placeProblem();
}

// A refusal of what was typed, unless it has a cause of its own, goes when the text is changed.
export function blameText() {
  problemCause ??= "text";
}

// With a cause, only a problem that had that cause is cleared.
export function clearProblem(cause = problemCause) {
  if (cause === problemCause) showProblem("");
}

export function placeProblem() {
  const front = document.querySelector("dialog[open]") ?? coveringPanel();
  const slot = front?.querySelector("[data-problems]") ?? document.querySelector("#alerts [data-problems]");
  const problem = byId("problem");
  if (problem.parentNode !== slot) slot.append(problem);
  if (front && !problem.hidden) problem.scrollIntoView({ block: "nearest" });
}
document.addEventListener("close", placeProblem, { capture: true });

on("click", "#problem button", () => {
  clearProblem();
  focusFront();
});
