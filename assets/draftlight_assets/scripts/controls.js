// The theme, and the habits of pointer and keyboard that hold all over the page.
import { byId, intercept, on } from "./dom.js";
import { closeChats, coveringPanel, showSettings } from "./panels.js";
import { post } from "./requests.js";
import { shown } from "./unsent.js";

on("click", "#earlier", () => post("earlier"));

on("click", "#theme", () => (localStorage.draftlightTheme = document.body.classList.toggle("dark") ? "dark" : "light"));
if (localStorage.draftlightTheme) document.body.classList.toggle("dark", localStorage.draftlightTheme === "dark");

// A double click is one action: its second half would press whatever the first put there, as Stop after Send.
const REPEATABLE = "[data-action=version], #earlier, #more-chats, #theme";
for (const type of ["mousedown", "click"]) {
  intercept(type, "button, #chats-backdrop", (button, event) => {
    if (event.detail < 2 || button.matches(REPEATABLE)) return false;
    event.preventDefault();
    return true;
  });
}

// The Enter that confirms an input method's text must not send. Safari reports it only as key 229.
const isComposing = (_, event) => event.isComposing || event.keyCode === 229;
for (const type of ["keydown", "keypress"]) intercept(type, "body", isComposing);

// On the window, so that whatever else Esc can close has had its turn.
addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || event.defaultPrevented || document.querySelector("dialog[open]")) return;
  const menu = document.querySelector("#chat-list details[open]");
  const isBusy = document.body.classList.contains("dl-busy");
  if (menu) {
    menu.removeAttribute("open");
    menu.firstElementChild.focus();
  } else if (coveringPanel() === byId("chats")) closeChats();
  else if (isBusy && !coveringPanel() && !byId("settings").contains(document.activeElement)) post("stop", {}, shown);
  else if (!byId("settings").hidden) showSettings(false);
});
