// Connects the controls of ui/controls.py to the settings' owner, ui/preferences.py, which checks and saves them.
import { byId, create, on, setField, uniqueName } from "./dom.js";
import { drawPresets } from "./presets.js";
import { clearProblem } from "./problems.js";
import { ask, inLine, isUnkept, keep } from "./requests.js";
import { onPatch } from "./stream.js";

const BODY_CLASSES = { highlights: ["dl-unmarked", false], rejected: ["dl-with-rejected", true], unsure: ["dl-unsure", true] };
const settingKey = (/** @type {string} */ name) => `setting ${name}`;
const inputsOf = (/** @type {string} */ name) => /** @type {HTMLInputElement[]} */ ([...byId(name).querySelectorAll("input, textarea, select")]);
/** @type {Fields} */
const values = {};
let autoK = null;

// The keystrokes that spell one value are one edit, so that a refused 99 does not leave its 9 saved.
let edit = uniqueName();
let typingIn = null;
function changeSetting(/** @type {string} */ name, /** @type {unknown} */ entered) {
  keep(settingKey(name), { route: "settings", fields: { name, entered, edit }, whenKept: drawSettings });
  clearProblem("setting");
  if (entered !== null) drawValue(name, entered);
}
export const toggleSetting = (/** @type {string} */ name) => changeSetting(name, !values[name]);

on("input", ".dl-setting :is(input, textarea, select)", (input) => {
  const name = input.closest(".dl-setting").id;
  typingIn = input;
  changeSetting(name, input.type === "checkbox" ? input.checked : input.value);
  if (name === "k" && values.auto_k) changeSetting("auto_k", false);
});
on("change", ".dl-setting", () => {
  edit = uniqueName();
  typingIn = null;
});
on("click", "[data-reset]", (button) => changeSetting(button.closest(".dl-setting").id, null));

// There is one k on show: Auto's while that chooses, and else the user's.
onPatch("chosen-k", (k) => {
  autoK = k;
  drawValue("k", values.k);
});

function drawValue(/** @type {string} */ name, /** @type {any} */ value) {
  values[name] = value;
  const text = String((name === "k" && values.auto_k ? autoK : value) ?? "");
  for (const input of inputsOf(name)) {
    if (input.type === "checkbox") input.checked = value;
    else if (input.type === "radio") input.checked = input.value === value;
    else if (input !== typingIn) setField(input, input.type === "range" ? text || String(value) : text);
  }
  if (name === "auto_k") drawValue("k", values.k);
  if (name in BODY_CLASSES) document.body.classList.toggle(BODY_CLASSES[name][0], value === BODY_CLASSES[name][1]);
}

function drawFault(/** @type {string} */ name, fault = "") {
  const field = byId(name);
  const id = `${name}-fault`;
  if (!fault) byId(id)?.remove();
  else if (byId(id)) byId(id).textContent = fault;
  else {
    const note = create("p", { id, className: "dl-fault", role: "alert", textContent: fault });
    (field.closest("#steering") ?? field).append(note);
    field.closest("details")?.setAttribute("open", "");
    if (field.contains(document.activeElement)) note.scrollIntoView({ block: "nearest" });
  }
  inputsOf(name)[0].ariaInvalid = String(Boolean(fault));
  inputsOf(name)[0].setAttribute("aria-describedby", id);
}

function drawEfforts(/** @type {string[]} */ levels) {
  const choice = byId("effort").querySelector("select");
  byId("effort").hidden = !levels.length;
  if (String([...choice.options].map((option) => option.value)) === String(["default", ...levels])) return;
  choice.replaceChildren(new Option("The model's own", "default"), ...levels.map((level) => new Option(level)));
}

/** @param {Answer} settings */
export function drawSettings({ shown, faults, can_think: canThink, lacks_draft_model: lacksDraft, has_mtp: hasMtp, presets, efforts }) {
  drawPresets(presets);
  drawEfforts(efforts);
  for (const [name, value] of Object.entries(shown)) {
    if (isUnkept(settingKey(name))) continue;
    drawValue(name, value);
    drawFault(name, faults[name]);
  }
  for (const choice of inputsOf("drafter")) {
    choice.disabled = lacksDraft && !(hasMtp && choice.value !== "model");
    choice.parentElement.hidden = choice.value === "mtp" && !hasMtp && !choice.checked;
  }
  byId("no-draft").hidden = !lacksDraft || hasMtp;
  byId("thinking").hidden = !canThink;
}

export function fetchSettings() {
  inLine(async () => {
    const answer = await ask("settings");
    if (answer) drawSettings(answer);
  });
}
// Each model has defaults of its own, and a chat may have a preset. Both come with each connection too.
for (const name of ["ready", "chat", "preset"]) onPatch(name, fetchSettings);
on("click", "#open-settings", fetchSettings); // another tab may have changed the presets
