// Going from chat to chat.
import { on } from "./dom.js";
import { clearProblem, showProblem } from "./problems.js";
import { accepted, answerToJson, deliverAll, inLine } from "./requests.js";
import { onPatch } from "./stream.js";
import { arrive, beginVisit, shown } from "./unsent.js";

// Gives the server's answer, or null if the tab stays where it was.
export function goTo(/** @type {string} */ route, fields = {}) {
  const left = shown;
  const visit = beginVisit();
  return inLine(async () => {
    clearProblem();
    const answer = accepted(await answerToJson(route, fields));
    arrive(visit, answer ?? left);
    return answer;
  });
}

// Takes up this chat if it is still there, and else the one that the server has for this tab.
let firstEdition;
export function join(chat = shown.chat ?? location.hash.slice(1)) {
  const asker = shown;
  return inLine(async () => {
    const answer = await answerToJson("join", { chat, hidden: document.hidden });
    if (answer.problem) return false;
    // The app may have been started again as another version.
    firstEdition ??= answer.edition;
    if (answer.edition !== firstEdition) location.reload();
    if (answer.note) showProblem(answer.note);
    if (!asker.chat) arrive(asker, answer);
    else if (asker === shown && asker.chat !== answer.chat) arrive(beginVisit(), answer);
    deliverAll();
    return true;
  });
}

onPatch("chat", ({ id, saved, title }) => {
  history.replaceState(null, "", location.pathname + location.search + (saved ? `#${id}` : ""));
  document.title = title ? `${title} · Draftlight` : "Draftlight";
  if (shown.chat && shown.chat !== id) join(""); // as after a deletion or an import
});
addEventListener("hashchange", () => location.hash && goTo("chats/open", { chat: location.hash.slice(1) }));
on("click", "#new-chat", () => goTo("chats/new"));
