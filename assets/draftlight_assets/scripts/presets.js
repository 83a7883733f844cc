// The presets. The server keeps them (ui/presets.py).
import { byId, on, setField } from "./dom.js";
import { post } from "./requests.js";
import { drawSettings, fetchSettings } from "./settings.js";

let presets = { names: [], chosen: "" };

export function drawPresets(latest) {
  presets = latest;
  const { names, chosen, changed, is_changed: isChanged } = latest;
  const isSaved = names.includes(chosen);
  const options = [new Option("None", ""), ...names.map((name) => new Option(name, name))];
  // The chat's own copies are entries apart, so that both they and what was saved can be chosen again.
  const copies = changed.map((name) => new Option(`${name} (${names.includes(name) ? "changed" : "not saved"})`, name));
  byId("preset").replaceChildren(...options, ...copies);
  byId("preset").selectedIndex = isChanged ? options.length + changed.indexOf(chosen) : names.indexOf(chosen) + 1;
  byId("delete-preset").hidden = !isSaved;
  byId("default-preset").parentElement.hidden = !isSaved;
  byId("default-preset").checked = latest.default === chosen;
}

async function changePresets(action, name, more) {
  const answer = await post(`presets/${action}`, { name, ...more });
  if (answer) drawSettings(answer);
  else fetchSettings();
  return answer;
}
on("change", "#preset", (choice) => changePresets("use", choice.value, { as_changed: choice.selectedIndex > presets.names.length }));
on("change", "#default-preset", (box) => changePresets("default", box.checked ? presets.chosen : ""));
on("click", "#delete-preset", () => {
  byId("preset").focus();
  changePresets("delete", presets.chosen);
});

function showNaming(isShown) {
  byId("naming").hidden = !isShown;
  if (!isShown) return byId("save-preset").focus();
  setField(byId("preset-name"), presets.chosen);
  sayWhatSavingDoes();
  byId("preset-name").focus();
  byId("preset-name").select();
}
function sayWhatSavingDoes() {
  const typed = byId("preset-name").value.trim().split(/\s+/).join(" ").toLowerCase();
  const isTaken = presets.names.some((name) => name.toLowerCase() === typed);
  byId("naming").querySelector("button").textContent = isTaken ? "Replace" : "Save";
}
on("click", "#save-preset", () => showNaming(byId("naming").hidden));
on("input", "#preset-name", sayWhatSavingDoes);
on("keydown", "#naming", (_, event) => {
  if (event.key !== "Escape") return;
  event.preventDefault();
  showNaming(false);
});
on("submit", "#naming", async (_, event) => {
  event.preventDefault();
  if (await changePresets("save", byId("preset-name").value)) showNaming(false);
});
