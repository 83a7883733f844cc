// Deleting chats, and bringing them back: by Undo at once, or from the bin for a day.
import { byId, create, on } from "./dom.js";
import { post } from "./requests.js";
import { chatOf, listed } from "./sidebar.js";
import { turns } from "./transcript.js";
import { shown } from "./unsent.js";
import { goTo } from "./visits.js";

let undoable = []; // what this page has deleted, the latest last

function offerUndo() {
  const hadFocus = document.activeElement === byId("undo-delete");
  byId("deleted").hidden = !undoable.length;
  byId("deleted").firstElementChild.textContent = undoable.length ? `Deleted “${undoable.at(-1).title}”` : "";
  if (hadFocus && !undoable.length) byId("chat-search").focus();
}

let binned = "";
export function drawDeleted(chats) {
  if (binned === JSON.stringify(chats)) return;
  binned = JSON.stringify(chats);
  const bin = byId("bin");
  const hadFocus = bin.contains(document.activeElement);
  const rows = chats.map(({ id, title }) => {
    const row = create("li");
    row.dataset.chat = id;
    row.append(
      create("span", { textContent: title, title }),
      create("button", { type: "button", textContent: "Restore", ariaLabel: `Restore ${title}` }),
    );
    return row;
  });
  bin.hidden = !chats.length;
  bin.firstElementChild.textContent = `Deleted in the last day (${chats.length})`;
  bin.lastElementChild.replaceChildren(...rows);
  if (hadFocus) (chats.length ? bin.firstElementChild : byId("chat-search")).focus();
}

on("click", "#chat-list .dl-delete", async (button) => {
  const { id, title } = listed.find((chat) => chat.id === chatOf(button));
  const wasOpen = id === shown.chat;
  if (!(await (wasOpen ? goTo : post)("chats/delete", { chat: id }))) return;
  undoable.push({ id, title, wasOpen });
  offerUndo();
  if (byId("chats").contains(document.activeElement)) byId("undo-delete").focus();
});

async function restore(chat) {
  const wasOpen = undoable.find(({ id }) => id === chat)?.wasOpen;
  undoable = undoable.filter(({ id }) => id !== chat); // at once, so that the next Undo takes the next chat
  offerUndo();
  if ((await post("chats/undelete", { chat })) && wasOpen && !turns.children.length) goTo("chats/open", { chat });
}
on("click", "#undo-delete", () => restore(undoable.at(-1).id));
on("click", "#bin button", (button) => restore(chatOf(button)));
