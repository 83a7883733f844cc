// The list of chats and the settings open at the sides. The focus goes into each, and returns when it closes.
import { byId, messageBox, on } from "./dom.js";
import { placeProblem } from "./problems.js";

export const narrow = matchMedia("(max-width: 1000px)");
const tiny = matchMedia("(max-width: 768px)"); // below this, the settings lie over the page
const isListing = () => document.body.classList.contains("dl-listing");

export function coveringPanel() {
  if (tiny.matches && !byId("settings").hidden) return byId("settings");
  return narrow.matches && isListing() ? byId("chats") : null;
}

export function focusFront() {
  const front = document.querySelector("dialog[open]") ?? coveringPanel();
  (front?.querySelector("input, button") ?? messageBox()).focus();
}

// What a panel covers is out of the keyboard's reach too.
function coverPage() {
  for (const id of ["top", "transcript", "dock"]) byId(id).inert = Boolean(coveringPanel());
  placeProblem();
}
tiny.addEventListener("change", coverPage);

function showChats(open) {
  document.body.classList.toggle("dl-listing", open);
  byId("toggle-chats").ariaExpanded = String(open);
  coverPage();
}
export function restoreChats() {
  showChats(!narrow.matches && localStorage.draftlightSidebar !== "closed");
}
narrow.addEventListener("change", restoreChats);

export function closeChats(next = byId("toggle-chats")) {
  showChats(false);
  next.focus();
}
on("click", "#toggle-chats, #close-chats, #chats-backdrop", () => {
  if (!narrow.matches) localStorage.draftlightSidebar = isListing() ? "closed" : "open";
  if (isListing()) return closeChats();
  showChats(true);
  byId("chat-search").focus();
});

export function showSettings(/** @type {boolean} */ open) {
  const hadFocus = document.activeElement === document.body || byId("settings").contains(document.activeElement);
  byId("settings").hidden = !open;
  byId("open-settings").ariaExpanded = String(open);
  coverPage();
  if (open || hadFocus) byId(open ? "close-settings" : "open-settings").focus();
}
on("click", "#open-settings, #close-settings", () => showSettings(Boolean(byId("settings").hidden)));
