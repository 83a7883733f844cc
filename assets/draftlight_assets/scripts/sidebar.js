// The list of saved chats. Titles and snippets reach the page only as text nodes.
const narrow = matchMedia("(max-width: 1000px)");
let openChat = null;
let listed = [];

function showSidebar(open) {
  document.body.classList.toggle("dl-listing", open);
  byId("toggle-chats").setAttribute("aria-expanded", open);
}
const restoreSidebar = () => showSidebar(!narrow.matches && localStorage.draftlightSidebar !== "closed");
mounted.then(restoreSidebar);
narrow.addEventListener("change", restoreSidebar);
on("click", "#toggle-chats, #chats-backdrop", () => {
  const open = !document.body.classList.contains("dl-listing");
  if (!narrow.matches) localStorage.draftlightSidebar = open ? "open" : "closed";
  showSidebar(open);
});

function when(seconds) {
  const date = new Date(1000 * seconds);
  const isToday = date.toDateString() === new Date().toDateString();
  return isToday ? date.toLocaleTimeString([], { timeStyle: "short" }) : date.toLocaleDateString([], { dateStyle: "medium" });
}

function chatRow(chat) {
  const row = byId("chat-row").firstElementChild.cloneNode(true);
  row.dataset.chat = chat.id;
  row.querySelector("b").textContent = row.querySelector(".dl-open").title = chat.title;
  row.querySelector("small").textContent = chat.snippet || when(chat.updated);
  for (const link of row.querySelectorAll("a")) link.href = address("export", { chat: chat.id, format: link.dataset.format });
  return row;
}

function markOpenChat() {
  for (const row of byId("chat-list").children) row.toggleAttribute("aria-current", row.dataset.chat === openChat);
}

// A menu that the user has just opened stays open when the list changes under it.
function drawList() {
  const withMenu = byId("chat-list").querySelector("li:has(details[open])")?.dataset.chat;
  const rows = listed.map(chatRow);
  for (const row of rows) row.querySelector("details").open = row.dataset.chat === withMenu;
  byId("chat-list").replaceChildren(...rows);
}

let latestListing = 0;
const LISTED_AT_A_TIME = 50;
let listLength = LISTED_AT_A_TIME;
async function list(length = listLength) {
  const [number, query] = [++latestListing, byId("chat-search").value];
  const answer = await ask("chats", { query, limit: (listLength = length) });
  if (!answer || number !== latestListing) return;
  const before = JSON.stringify(listed);
  listed = answer.chats;
  if (JSON.stringify(listed) !== before) drawList();
  byId("more-chats").hidden = !answer.more;
  byId("no-chats").textContent = listed.length ? "" : query.trim() ? "No chat matches." : "Your chats will be listed here.";
  markOpenChat();
}
onPatch("listed", () => byId("chat-list").querySelector("input") || list());
on("input", "#chat-search", () => list(LISTED_AT_A_TIME));
on("click", "#more-chats", () => list(listLength + LISTED_AT_A_TIME));

// Each request names its chat, which the tab may have left by then, and waits for the one before.
const ECHO_MS = 1000;
let systemSaved = Promise.resolve();
let systemTypedAt = -Infinity;
on("input", "#system textarea", ({ value: text }, event) => {
  if (!event.isTrusted) return;
  const chat = openChat;
  systemTypedAt = performance.now();
  systemSaved = systemSaved.then(() => post("chats/system", { chat, text }));
});

onPatch("chat", ({ id, saved, title, system }) => {
  history.replaceState(null, "", location.pathname + location.search + (saved ? "#" + id : ""));
  document.title = title ? `${title} · Draftlight` : "Draftlight";
  const isEcho = id === openChat && performance.now() - systemTypedAt < ECHO_MS;
  if (!isEcho) setField(document.querySelector("#system textarea"), system);
  openChat = id;
  markOpenChat();
});

const chatOf = (inside) => inside.closest("[data-chat]").dataset.chat;
on("click", "#chat-list .dl-open", (button) => {
  post("chats/open", { chat: chatOf(button) });
  if (narrow.matches) showSidebar(false);
});
on("click", "body", (_, { target }) => {
  for (const menu of byId("chat-list").querySelectorAll("details[open]")) menu.open = menu.firstElementChild.contains(target);
});

on("click", "#chat-list summary", (summary) =>
  requestAnimationFrame(() => summary.nextElementSibling.scrollIntoView({ block: "nearest" })),
);

on("click", "#chat-list .dl-rename", (button) => {
  const [chat, opener] = [chatOf(button), button.closest("li").querySelector(".dl-open")];
  const box = Object.assign(document.createElement("input"), { value: opener.title, ariaLabel: "The chat's name" });
  opener.replaceWith(box);
  box.select();
  box.onkeydown = (event) => {
    if (event.key === "Escape") box.value = opener.title;
    else if (event.key !== "Enter") return;
    event.preventDefault();
    box.blur();
  };
  box.onblur = async () => {
    box.replaceWith(opener);
    if (box.value !== opener.title) await post("chats/rename", { chat, title: box.value });
    list();
  };
  box.focus();
});

const deleted = []; // the latest last, so that several can be undone
function offerUndo() {
  byId("deleted").hidden = !deleted.length;
  byId("deleted").firstElementChild.textContent = deleted.length ? `Deleted “${deleted.at(-1).title}”` : "";
}
on("click", "#chat-list .dl-delete", async (button) => {
  const chat = listed.find(({ id }) => id === chatOf(button));
  const wasOpen = chat.id === openChat;
  if (await post("chats/delete", { chat: chat.id })) deleted.push({ ...chat, wasOpen });
  offerUndo();
});
on("click", "#undo-delete", async () => {
  const { id: chat, wasOpen } = deleted.at(-1);
  if (!(await post("chats/undelete", { chat }))) return;
  deleted.pop();
  if (wasOpen && !turns.children.length) post("chats/open", { chat });
  offerUndo();
});

on("click", "#import-chat", () => byId("import-file").click());
on("change", "#import-file", async (input) => {
  if (input.files.length) await upload("import", input.files[0]);
  input.value = "";
  if (narrow.matches) showSidebar(false);
});
