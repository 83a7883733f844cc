// The boxes that the user writes in. Each shows the text of one place in its chat (unsent.js).
import { byId, create, messageBox, on, setField, show } from "./dom.js";
import { blameText, clearProblem } from "./problems.js";
import { post } from "./requests.js";
import { onPatch } from "./stream.js";
import { turns } from "./transcript.js";
import { discard, joined, shown, takeBack, textsChanged, write } from "./unsent.js";

export const MESSAGE_BOX = "";
const SYSTEM_BOX = "system"; // any other place is the id of a turn that is being edited
export const REPLY_BOX = "-reply"; // follows that id, if it is the reply that is edited
const CANCEL = '<button type="button" data-cancel-edit>Cancel</button>';
const MESSAGE_EDITOR = `<div class="dl-chips"></div><textarea aria-label="Edit the message"></textarea>
<button type="button" data-attach>Attach files</button>${CANCEL}<button class="dl-primary">Send</button>`;
const REPLY_EDITOR = `<textarea aria-label="The reply's text"></textarea>${CANCEL}<button class="dl-primary" title="Or press Ctrl-Enter">Save</button>`;

const editorOf = (/** @type {string} */ place) => turns.querySelector(`.dl-editor[data-place="${place}"]`);
export const placeOf = (/** @type {Element} */ inside) => inside.closest(".dl-editor")?.dataset.place ?? MESSAGE_BOX;
export const focusBox = (/** @type {string} */ place) => (editorOf(place)?.querySelector("textarea") ?? messageBox()).focus();

function typed(/** @type {string} */ place, /** @type {string} */ text) {
  if (!text.startsWith(shown.texts[place] ?? "")) clearProblem("text"); // adding to a refused text does not fix it
  write(shown, place, text);
}
on("input", "#message textarea, .dl-editor textarea", (box) => typed(placeOf(box), box.value));
on("input", "#system textarea", (box) => typed(SYSTEM_BOX, box.value));
if (messageBox().value) typed(MESSAGE_BOX, messageBox().value); // before the scripts had loaded

// What the stream last said of each box: its files, and any message that waits or has come back.
let streamed = { chat: null, boxes: {} };
const boxesOnShow = () => /** @type {Fields} */ (streamed.chat === shown.chat ? streamed.boxes : {});

function drawBoxes() {
  const boxes = boxesOnShow();
  for (const [place, { returned }] of Object.entries(boxes)) if (returned) takeBack(place, returned);
  setField(messageBox(), shown.texts[MESSAGE_BOX] ?? "");
  setField(byId("system").querySelector("textarea"), shown.texts[SYSTEM_BOX] ?? "");
  for (const article of turns.children) {
    const { turn } = article.dataset;
    drawEditor(turn, MESSAGE_EDITOR, article.firstElementChild, boxes[turn]?.files);
    drawEditor(turn + REPLY_BOX, REPLY_EDITOR, article.querySelector("[data-part=reply]"));
  }
  const waiting = Object.values(boxes).map((box) => box.waiting);
  show(byId("attachments"), waiting.join("") + (boxes[MESSAGE_BOX]?.files ?? ""));
}

/** @type {(place: string, html: string, replaced: Element, files?: string) => void} */
function drawEditor(place, html, replaced, files = "") {
  if (!(place in shown.texts)) return editorOf(place)?.remove();
  const editor = editorOf(place) ?? create("form", { className: "dl-editor", innerHTML: html });
  editor.dataset.place = place;
  if (!editor.isConnected) replaced.before(editor);
  setField(editor.querySelector("textarea"), shown.texts[place]);
  for (const chips of editor.querySelectorAll(".dl-chips")) show(chips, files);
}

onPatch("unsent", (unsent) => {
  streamed = unsent;
  drawBoxes();
});
onPatch("order", drawBoxes);
textsChanged.addEventListener("change", drawBoxes);

export const act = (/** @type {Fields} */ action) => post("act", { action }, shown);

// The box is emptied at once, so that what is typed next is the next message. A refused text comes back.
async function send(/** @type {string} */ place, example = null) {
  const visit = shown;
  const text = example ?? visit.texts[place] ?? "";
  const refused = boxesOnShow()[place]?.refused ?? [];
  if (place !== MESSAGE_BOX) delete visit.texts[place];
  else if (!example) visit.texts[place] = "";
  drawBoxes();
  messageBox().focus();
  const turn = place.endsWith(REPLY_BOX) && place.slice(0, -REPLY_BOX.length);
  if (await act(turn ? { name: "edit-reply", turn, text } : { name: "send", place, text, refused })) {
    if (place === MESSAGE_BOX) write(visit, place, visit.texts[place] ?? "");
    return;
  }
  blameText();
  write(visit, place, joined(text, visit.texts[place]));
  drawBoxes();
  if (place !== MESSAGE_BOX) focusBox(place);
}
on("click", "#send", () => send(MESSAGE_BOX));
on("click", ".dl-example", (button) => send(MESSAGE_BOX, button.textContent));
on("click", "#stop", () => post("stop", {}, shown));
on("click", "[data-call-off]", () => post("unsent/call-off", {}, shown));
on("click", "#stop, #new-chat, [data-call-off]", () => messageBox().focus());
on("submit", ".dl-editor", (editor, event) => {
  event.preventDefault();
  send(placeOf(editor));
});

export function openEditor(/** @type {string} */ place, /** @type {string} */ text) {
  write(shown, place, shown.texts[place] ?? text);
  drawBoxes();
  focusBox(place);
}

function closeEditor(/** @type {string} */ place) {
  const opener = editorOf(place).parentElement.querySelector(`[data-action=edit${place.endsWith(REPLY_BOX) ? REPLY_BOX : ""}]`);
  discard(place);
  clearProblem("text");
  opener?.focus();
}
on("click", "[data-cancel-edit]", (button) => closeEditor(placeOf(button)));

on("keydown", "#message textarea, .dl-editor", (box, event) => {
  const place = placeOf(box);
  const sends = place.endsWith(REPLY_BOX) ? event.ctrlKey || event.metaKey : !event.shiftKey; // a reply has many lines
  if (event.key === "Enter" && sends && event.target.matches("textarea")) send(place);
  else if (event.key === "Escape" && place !== MESSAGE_BOX) closeEditor(place);
  else return;
  event.preventDefault();
});
