// Connects the controls of ui/controls.py to the settings' owner, ui/preferences.py, which checks and saves them.
const switchOf = (id) => document.querySelector(`#${id} input[type=checkbox]`);
const setSwitch = (id, wanted) => switchOf(id).checked !== wanted && switchOf(id).click();
const settingKey = (name) => `setting ${name}`;

// The keystrokes that spell one value are one edit, so that a refused 99 does not leave its 9 saved.
let edit = uniqueName();
let typingIn = null;
function changeSetting(name, entered) {
  keep(settingKey(name), { route: "settings", fields: { name, entered, edit }, whenKept: drawSettings });
  clearProblem("setting");
}

on("input", ".dl-setting :is(input, textarea)", (input) => {
  if (isDrawing) return;
  const name = input.closest(".dl-setting").id;
  typingIn = input;
  changeSetting(name, input.type === "checkbox" ? input.checked : input.value);
  if (name === "k") setSwitch("auto_k", false);
  mirrorSwitches();
});
on("change", ".dl-setting", () => {
  edit = uniqueName();
  typingIn = null;
});

// Gradio would reset a slider to its value at the app's start, and silently clamp a number that is left.
intercept("click", ".dl-setting .reset-button", (button) => {
  changeSetting(button.closest(".dl-setting").id, null);
  return true;
});
intercept("blur", ".dl-setting input[type=number]", () => true);

function mirrorSwitches() {
  document.body.classList.toggle("dl-unmarked", !switchOf("highlights").checked);
  document.body.classList.toggle("dl-with-rejected", switchOf("rejected").checked);
  document.body.classList.toggle("dl-unsure", switchOf("unsure").checked);
}

function drawValue(name, value) {
  const input = byId(name).querySelector("input, textarea");
  if (input.type === "checkbox") setSwitch(name, value);
  else if (input.type === "radio") {
    const choice = [...byId(name).querySelectorAll("input")].find((each) => each.value === value);
    if (!choice.checked) choice.click();
  } else if (input !== typingIn) setField(input, String(value));
}

function drawFault(name, fault = "") {
  const field = byId(name);
  const id = `${name}-fault`;
  if (!fault) byId(id)?.remove();
  else if (byId(id)) byId(id).textContent = fault;
  else {
    const note = create("p", { id, className: "dl-fault", role: "alert", textContent: fault });
    (field.closest("#steering") ?? field).append(note);
    if (field.contains(document.activeElement)) note.scrollIntoView({ block: "nearest" });
  }
  const input = field.querySelector("input, textarea");
  input.ariaInvalid = Boolean(fault);
  input.setAttribute("aria-describedby", id);
}

function drawSettings({ shown: values, faults, can_think: canThink, lacks_draft_model: lacksDraft, has_mtp: hasMtp, presets }) {
  drawPresets(presets);
  const drafters = byId("drafter").querySelectorAll("input");
  for (const choice of drafters) choice.disabled = false; // or it could not be set
  for (const [name, value] of Object.entries(values)) {
    if (unkept.has(settingKey(name))) continue;
    drawing(() => drawValue(name, value));
    drawFault(name, faults[name]);
  }
  for (const choice of drafters) choice.disabled = lacksDraft && !(hasMtp && choice.value !== "model");
  document.body.classList.toggle("dl-lacks-draft", lacksDraft && !hasMtp);
  document.body.classList.toggle("dl-has-mtp", hasMtp);
  document.body.classList.toggle("dl-can-think", canThink);
  mirrorSwitches();
}

function fetchSettings() {
  inLine(async () => {
    const answer = await ask("settings");
    if (answer) drawSettings(answer);
  });
}
// Each model has defaults of its own, and a chat may have a preset. Both come with each connection too.
onPatch("ready", fetchSettings);
onPatch("chat", fetchSettings);
on("click", "#open-settings", fetchSettings); // another tab may have changed the presets
mounted.then(() => {
  byId("drafter").append(create("p", { id: "no-draft", textContent: "No draft model is loaded, so drafts come from lookup." }));
  mirrorSwitches();
});
