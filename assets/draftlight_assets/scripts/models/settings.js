// The pair in use, and its context, precision and device.
import { byId } from "../dom.js";
import { act } from "./activity.js";
import { detail, latestOnly, make, panel, placement } from "./parts.js";

const settingsForm = byId("models-settings");
const [, undo, apply] = settingsForm.querySelectorAll("button");
const selects = [...settingsForm.querySelectorAll("select")];
let picked = null; // the selects' values, from a change until it is applied or undone

const askForSettings = latestOnly("/settings", (answer) => {
  const memory = byId("models-memory");
  if (!answer.problem) settingsForm.hidden = !answer.options;
  memory.textContent = answer.problem ?? (answer.memory ? `${answer.memory}.` : "");
  memory.classList.toggle("dl-caution", !answer.fits);
  apply.ariaDisabled = String(!answer.fits);
  if (!answer.options) return;
  byId("models-state").textContent = answer.heading;
  byId("models-running").replaceChildren(
    make("div", "dl-row-title", Object.assign(make("b", "", answer.title), { title: answer.model })),
    detail(`Draft: ${answer.draft_title ?? "context lookup"}`, answer.running),
    detail(answer.reason),
    placement(answer) ?? "",
  );
  for (const select of selects) showOptions(select, answer.options[select.name], answer.wanted[select.name]);
  if (!answer.is_changed) picked = null;
  showButtons(answer.is_changed);
});
export const refreshSettings = () => askForSettings(picked ?? {});

panel.addEventListener("close", () => {
  picked = null;
});

// Options are changed in place, since replacing them would close a list that is open.
function showOptions(select, options, chosen) {
  select.length = options.length;
  for (const [at, { value, label }] of options.entries()) Object.assign(select.options[at], { value: value ?? "", text: label });
  select.value = chosen ?? "";
}

function showButtons(isChanged) {
  if (!isChanged && [undo, apply].some((each) => each === document.activeElement)) selects[0].focus();
  apply.hidden = !isChanged;
  undo.hidden = !picked;
}

const selectedSettings = () => Object.fromEntries(new FormData(settingsForm));
settingsForm.onchange = () => {
  picked = selectedSettings();
  byId("models-memory").textContent = "Working out the memory…";
  apply.ariaDisabled = "false";
  showButtons(true);
  refreshSettings();
};
settingsForm.onreset = (event) => {
  event.preventDefault();
  picked = null;
  refreshSettings();
};
settingsForm.onsubmit = (event) => {
  event.preventDefault();
  if (apply.hidden || apply.ariaDisabled === "true") return;
  picked = null;
  showButtons(false);
  act("/reload", selectedSettings());
};
