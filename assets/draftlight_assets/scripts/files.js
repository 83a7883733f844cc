// Attaching files to a message, and previewing the text that the model will get from one.
import { focusBox, MESSAGE_BOX, placeOf, REPLY_BOX } from "./composer.js";
import { byId, create, messageBox, on } from "./dom.js";
import { clearProblem, showProblem } from "./problems.js";
import { about, answerTo, ask, inLine, post } from "./requests.js";
import { shown } from "./unsent.js";

const MAX_ATTACHED_BYTES = 40 << 20; // an image's limit, the largest; a reader needs one byte more to name its own

function attach(/** @type {string} */ box, /** @type {File[]} */ files) {
  const place = box.endsWith(REPLY_BOX) ? MESSAGE_BOX : box; // a reply has no files
  const visit = shown;
  const faults = [];
  clearProblem();
  for (const file of files) {
    inLine(async () => {
      const body = await file.slice(0, MAX_ATTACHED_BYTES + 1).arrayBuffer().catch(() => null);
      const { problem } = body
        ? await answerTo("files/attach", about(visit, { place, name: file.name }), { method: "POST", body })
        : { problem: "It is a folder, or cannot be read." };
      if (!problem) return;
      faults.push(`${file.name} was not attached. ${problem}`);
      showProblem(faults.join(" "));
    });
  }
}

let pickingFor = MESSAGE_BOX;
on("click", "[data-attach]", (button) => {
  pickingFor = placeOf(button);
  byId("attach-files").click();
});
on("cancel", "#attach-files", () => (pickingFor = MESSAGE_BOX));
on("change", "#attach-files", (input) => {
  attach(pickingFor, [...input.files]);
  focusBox(pickingFor);
  pickingFor = MESSAGE_BOX;
  input.value = "";
});

const carriesFiles = (event) => event.dataTransfer.types.includes("Files");
on("dragover", "body", (_, event) => carriesFiles(event) && event.preventDefault());
on("drop", "body", (_, event) => {
  if (!carriesFiles(event)) return;
  event.preventDefault();
  attach(placeOf(event.target), [...event.dataTransfer.files]);
});
on("paste", "#message, .dl-editor", (box, event) => {
  // Office programs put a picture of the copied text beside it. A browser's Copy image gives HTML, but no text.
  const { files, types } = event.clipboardData;
  if (!files.length || (types.includes("text/html") && types.includes("text/plain"))) return;
  event.preventDefault();
  attach(placeOf(box), [...files]);
});

const fileOf = (inside) => ({ place: placeOf(inside), file: inside.closest("[data-file]").dataset.file });
on("click", "[data-detach]", (button) => {
  post("unsent/detach", fileOf(button), shown);
  focusBox(placeOf(button));
});

/** @param {Answer} answer */
function showImage({ name, image }) {
  byId("viewer").querySelector("h2").textContent = name;
  byId("viewer").querySelector(".dl-lab-body").replaceChildren(create("img", { src: image, alt: name }));
  byId("viewer").showModal();
}
on("click", "[data-image]", async (button) => {
  const answer = await ask("image", { turn: button.closest("article").dataset.turn, digest: button.dataset.image });
  if (answer) showImage(answer);
});

let previewed = null; // the file's place and id, and the encoding of the text on show
async function preview(file, change) {
  const answer = await post("unsent/preview", { place: file.place, file: file.file, ...change }, shown);
  const dialog = byId("preview");
  const choice = byId("encoding");
  if (!answer) {
    choice.value = previewed?.encoding; // the file stays as it was
    return;
  }
  if (answer.image) return showImage(answer);
  previewed = { ...file, encoding: answer.encoding };
  byId("preview-name").textContent = answer.name;
  dialog.querySelector("pre").textContent = answer.text;
  drawChoices(answer);
  if (change) return;
  choice.replaceChildren(...Object.entries(answer.encodings).map(([name, label]) => new Option(label, name)));
  choice.value = answer.encoding;
  choice.parentElement.hidden = !choice.length;
  dialog.showModal();
}

// These are the ways to give the model less of a file, or more room for it.
/** @param {Answer} answer */
function drawChoices({ fit, unit, span, can_narrow: canNarrow, first_part: firstPart, larger }) {
  Object.assign(byId("preview-fit"), { textContent: fit, hidden: !fit });
  byId("narrow").hidden = !canNarrow;
  byId("narrow").querySelector("span").textContent = `Only these ${unit}s`;
  byId("span").value = span;
  Object.assign(byId("first-part"), { hidden: !firstPart, value: firstPart, textContent: `Take ${firstPart}, which fit` });
  byId("enlarging").hidden = !larger;
  byId("enlarging").firstElementChild.textContent = larger?.words ?? "";
  byId("enlarge").hidden = !larger?.is_possible;
  if (byId("preview").open && !document.activeElement.checkVisibility()) byId("span").focus();
}
on("click", "[data-preview]", (button) => preview(fileOf(button)));
on("change", "#encoding", (choice) => preview(previewed, { encoding: choice.value }));
on("change", "#span", (box) => preview(previewed, { span: box.value }));
on("submit", "#narrow", (_, event) => event.preventDefault()); // Enter, or leaving the box, is a change already
on("click", "#first-part", (button) => preview(previewed, { span: button.value }));
on("click", "#enlarge", async () => {
  if (await post("unsent/enlarge", { place: previewed.place, file: previewed.file }, shown)) byId("preview").close();
});
on("click", "#close-preview", () => byId("preview").close());
byId("preview").addEventListener("close", () => {
  clearProblem();
  // A new encoding redraws the chip that opened the preview.
  (document.querySelector(`[data-file="${previewed.file}"] [data-preview]`) ?? messageBox()).focus();
});
