// The list of saved chats. Titles and snippets reach the page only as text nodes.
import { drawDeleted } from "./deleting.js";
import { byId, create, messageBox, on } from "./dom.js";
import { closeChats, narrow } from "./panels.js";
import { showProblem } from "./problems.js";
import { ask, post } from "./requests.js";
import { showMatch } from "./search.js";
import { onPatch } from "./stream.js";
import { shown, textsChanged } from "./unsent.js";
import { goTo } from "./visits.js";

export let listed = [];

function when(seconds) {
  const date = new Date(1000 * seconds);
  const isToday = date.toDateString() === new Date().toDateString();
  return isToday ? date.toLocaleTimeString([], { timeStyle: "short" }) : date.toLocaleDateString([], { dateStyle: "medium" });
}

function chatRow(chat) {
  const row = document.importNode(byId("chat-row").firstElementChild, true);
  row.dataset.chat = chat.id;
  row.querySelector("b").textContent = row.querySelector(".dl-open").title = chat.title;
  row.querySelector("small").textContent = chat.snippet || when(chat.updated);
  return row;
}

function markOpenChat() {
  for (const row of byId("chat-list").children) row.toggleAttribute("aria-current", row.dataset.chat === shown.chat);
}

textsChanged.addEventListener("change", markOpenChat);

// A menu that the user has just opened stays open when the list changes under it, and the focus stays too.
const controlsOf = (row) => [...row.querySelectorAll("button, summary")];
function drawList() {
  const withMenu = byId("chat-list").querySelector("li:has(details[open])")?.dataset.chat;
  const withFocus = document.activeElement.closest("#chat-list li");
  const focusAt = withFocus && controlsOf(withFocus).indexOf(document.activeElement);
  const rows = listed.map(chatRow);
  for (const row of rows) row.querySelector("details").open = row.dataset.chat === withMenu;
  byId("chat-list").replaceChildren(...rows);
  if (!withFocus) return;
  const row = rows.find((each) => each.dataset.chat === withFocus.dataset.chat);
  ((row && controlsOf(row)[focusAt]) ?? byId("chat-search")).focus({ preventScroll: true });
}

let latestListing = 0;
const LISTED_AT_A_TIME = 50;
let listLength = LISTED_AT_A_TIME;
async function list(length = listLength) {
  const [number, query] = [++latestListing, byId("chat-search").value];
  listLength = length;
  const answer = await ask("chats", { query, limit: length });
  if (!answer || number !== latestListing || byId("chat-list").querySelector("input")) return;
  const before = JSON.stringify(listed);
  listed = answer.chats;
  if (JSON.stringify(listed) !== before) drawList();
  drawDeleted(answer.deleted);
  byId("more-chats").hidden = !answer.more;
  byId("no-chats").textContent = listed.length ? "" : query.trim() ? "No chat matches." : "Your chats will be listed here.";
  markOpenChat();
}
onPatch("listed", () => list());
on("input", "#chat-search", () => list(LISTED_AT_A_TIME));
on("click", "#more-chats", () => list(listLength + LISTED_AT_A_TIME));

export const chatOf = (inside) => inside.closest("[data-chat]").dataset.chat;
on("click", "#chat-list .dl-open", async (button) => {
  const opening = goTo("chats/open", { chat: chatOf(button), query: byId("chat-search").value });
  if (narrow.matches) closeChats(messageBox());
  const answer = await opening;
  showMatch(answer?.match);
  if (answer?.note) showProblem(answer.note);
});
on("click", "body", (_, { target }) => {
  for (const menu of byId("chat-list").querySelectorAll("details[open]")) {
    if (menu.lastElementChild.contains(document.activeElement)) menu.firstElementChild.focus();
    menu.toggleAttribute("open", menu.firstElementChild.contains(target));
  }
});

on("click", "#chat-list summary", (summary) =>
  requestAnimationFrame(() => summary.nextElementSibling.scrollIntoView({ block: "nearest" })),
);

on("click", "#chat-list .dl-rename", (button) => {
  const [chat, opener] = [chatOf(button), button.closest("li").querySelector(".dl-open")];
  const box = create("input", { value: opener.title, ariaLabel: "The chat's name" });
  opener.replaceWith(box);
  box.select();
  box.onkeydown = (event) => {
    if (event.key === "Escape") box.value = opener.title;
    else if (event.key !== "Enter") return;
    event.preventDefault();
    box.blur();
    opener.focus();
  };
  box.onblur = async () => {
    box.replaceWith(opener);
    if (box.value !== opener.title) await post("chats/rename", { chat, title: box.value });
    list();
  };
  box.focus();
});
