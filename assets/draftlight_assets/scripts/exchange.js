// Exporting and importing chats.
import { byId, create, messageBox, on } from "./dom.js";
import { closeChats, narrow } from "./panels.js";
import { clearProblem, showProblem } from "./problems.js";
import { accepted, address, answerTo, NO_ANSWER } from "./requests.js";
import { chatOf } from "./sidebar.js";

const MAX_IMPORT_BYTES = 256 << 20; // as in web/guard.py, which would cut the upload off

// The file is fetched first, so that a refusal is shown and not saved as the export.
async function exportChat(chat, format) {
  clearProblem();
  const response = await fetch(address("export", { chat, format })).catch(() => null);
  const name = response?.headers.get("Content-Disposition")?.split("''")[1];
  if (!name) return accepted((await response?.json().catch(() => null)) ?? NO_ANSWER);
  const link = create("a", { href: URL.createObjectURL(await response.blob()), download: decodeURIComponent(name) });
  link.click();
  setTimeout(URL.revokeObjectURL, 60_000, link.href);
  showProblem(decodeURIComponent(response.headers.get("Draftlight-Loss")));
}
on("click", "#chat-list [data-format]", (button) => exportChat(chatOf(button), button.dataset.format));

async function importChat(file) {
  if (file.size > MAX_IMPORT_BYTES) return showProblem(`${file.name} is too large: the limit for a chat is 256 MiB.`);
  clearProblem();
  const answer = await answerTo("files/import", { name: file.name }, { method: "POST", body: file });
  if (accepted(answer) && narrow.matches) closeChats(messageBox());
}
on("click", "#import-chat", () => byId("import-file").click());
on("change", "#import-file", (input) => {
  if (input.files.length) importChat(input.files[0]);
  input.value = "";
});
