// The presets, at the top of the settings. The server keeps them (ui/presets.py).
let presets = { names: [], chosen: "" };

function drawPresets(latest) {
  const { names, chosen, is_changed: isChanged } = (presets = latest);
  const isSaved = names.includes(chosen);
  const options = [new Option("None", ""), ...names.map((name) => new Option(name, name))];
  // The chat's own copy is an entry apart, so that choosing the preset again brings back what was saved.
  if (isChanged) options.push(Object.assign(new Option(`${chosen} (${isSaved ? "changed" : "not saved"})`, chosen), { disabled: true }));
  byId("preset").replaceChildren(...options);
  byId("preset").selectedIndex = isChanged ? options.length - 1 : names.indexOf(chosen) + 1;
  byId("delete-preset").hidden = !isSaved;
  byId("default-preset").parentNode.hidden = !isSaved;
  byId("default-preset").checked = latest.default === chosen;
}

async function changePresets(action, name) {
  const answer = await post(`presets/${action}`, { name });
  if (answer) drawSettings(answer);
  else fetchSettings();
  return answer;
}
on("change", "#preset", (choice) => changePresets("use", choice.value));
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
