// What can be done with a message: copy, edit, regenerate, continue, delete, and go through its versions.
import { act, openEditor, REPLY_BOX } from "./composer.js";
import { copy, messageBox, on } from "./dom.js";
import { ask, post } from "./requests.js";
import { onPatch } from "./stream.js";
import { turns } from "./transcript.js";

on("click", ".dl-copy", (button) => copy(button, button.closest(".dl-code").querySelector("code").textContent));

// The app's own window reaches nothing but the app (desktop/window.py).
for (const type of new URLSearchParams(location.search).has("window") ? ["click", "auxclick"] : []) {
  on(type, ".dl-reply a", (link, event) => {
    if (event.button > 1) return;
    event.preventDefault();
    post("open-link", { url: link.href });
  });
}

// The button that was pressed goes with its version, so the focus is handed to the next version's.
let stepping = null;
function stepVersion(button) {
  stepping = { at: [...turns.children].indexOf(button.closest("article")), label: button.ariaLabel };
  post("version", { turn: button.dataset.to });
}
onPatch("turns", () => {
  if (!stepping || document.activeElement !== document.body) return;
  const arrows = [...(turns.children[stepping.at]?.querySelectorAll("[data-action=version]:enabled") ?? [])];
  (arrows.find((arrow) => arrow.ariaLabel === stepping.label) ?? arrows[0])?.focus({ preventScroll: true });
  stepping = null;
});

// It cannot be undone, so the first press only asks.
function askToDelete(/** @type {HTMLElement} */ button, /** @type {string} */ turn) {
  if (button.classList.toggle("dl-asking")) {
    button.textContent = "Delete this message and its reply?";
    return button.focus();
  }
  messageBox().focus();
  post("turns/delete", { turn });
}
on("focusout", "[data-action=delete]", (button) => Object.assign(button, { className: "", textContent: "Delete" }));

on("click", "article [data-action]", async (button) => {
  const name = button.dataset.action;
  const turn = button.closest("article").dataset.turn;
  if (name === "version") return stepVersion(button);
  if (name === "delete") return askToDelete(button, turn);
  if (name === "regenerate" || name === "continue") {
    messageBox().focus();
    return act({ name, turn });
  }
  const texts = await ask("text", { turn });
  if (texts && name === "edit") openEditor(turn, texts.message);
  else if (texts && name === "edit-reply") openEditor(turn + REPLY_BOX, texts.answer);
  else if (texts) copy(button, name === "copy" ? texts.answer : texts.message);
});
