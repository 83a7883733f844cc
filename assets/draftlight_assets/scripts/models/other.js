// Another model: its Check, the picker of GGUF files, and the folder browser.
import { byId } from "../dom.js";
import { switchTo } from "./activity.js";
import { ask, badge, button, detail, errorNote, line, make, panel, placement, row, tooLarge } from "./parts.js";

const boxes = { model: byId("other-model"), draft: byId("other-draft") };
const verdict = byId("models-verdict");

let checks = 0;
function clearVerdict() {
  checks++;
  if (verdict.contains(document.activeElement)) boxes.model.focus();
  verdict.replaceChildren();
}

function checkWith(field, name) {
  boxes[field].value = name;
  check();
}

async function check() {
  const hadFocus = [verdict, byId("check-model")].some((each) => each.contains(document.activeElement));
  clearVerdict();
  const turn = checks;
  verdict.append(make("p", "", "Checking…"));
  const answer = await ask("/check", { model: boxes.model.value, draft: boxes.draft.value });
  if (turn !== checks) return;
  verdict.replaceChildren(...(answer.variants ? variantPicker(answer) : verdictNotes(answer)).filter(Boolean));
  // The button that had the focus has gone. No button takes it, or a second Enter would start a download.
  if (hadFocus) Object.assign(verdict, { tabIndex: -1 }).focus({ preventScroll: true });
  verdict.scrollIntoView({ block: "nearest" });
}

function verdictNotes(answer) {
  if (answer.problem) return [errorNote(answer.problem, answer.offer_lookup && button("Use lookup", () => checkWith("draft", "")))];
  const use = () => {
    clearVerdict();
    switchTo(answer);
  };
  if (!answer.fits) {
    const text = `${answer.title} is too large. ${tooLarge(answer).textContent}.`;
    return [errorNote(text, answer.smaller && button("Use that way", use))];
  }
  const alone = answer.has_head ? "Its own MTP head will draft." : "Drafts will come from context lookup.";
  const drafting = answer.draft ? `${answer.draft_title} can draft for it.` : alone;
  const download = answer.download ? `${answer.download} to download.` : "Nothing to download.";
  const action = button(answer.download ? "Download" : "Use", use, "dl-primary");
  const better = answer.draft_on_disk;
  return [
    ...answer.warnings.map((warning) => line("dl-note", warning)),
    line("dl-note dl-fine", `${answer.title} fits, in ${answer.memory}. ${drafting} ${download}`, action),
    placement(answer),
    better && line("dl-note", `${better.title} suits it as a draft.`, button("Draft with it", () => checkWith("draft", better.name))),
  ];
}

/** @param {Answer} answer */
function variantPicker({ place, field, variants }) {
  const rows = variants.map((each) => {
    const badges = [each.usual && badge("The usual choice", "dl-good"), each.on_disk && badge("On disk")];
    const facts = detail(each.size, each.fits && each.memory, each.widened && "widened in memory");
    if (each.problem) return row(each.name, each.label, [], [facts, make("p", "dl-caution", each.problem)], badge("Cannot run"));
    const action = each.fits || each.smaller ? button("Pick", () => checkWith(field, each.name)) : badge("Too large");
    return row(each.name, each.label, badges, [facts, placement(each), tooLarge(each)], action);
  });
  return [make("p", "", `${place} has ${variants.length} GGUF models. Pick one as the ${field}.`), make("ul", "", ...rows)];
}

async function browse(box, path) {
  const listing = await ask("/folders", { path });
  const place = byId("models-folders");
  if (listing.problem) return verdict.replaceChildren(errorNote(listing.problem));
  const close = () => {
    place.replaceChildren();
    box.focus();
  };
  const pick = (chosen) => {
    box.value = chosen;
    clearVerdict();
    close();
  };
  const entries = listing.entries.map(({ name, path, model }) => {
    const entry = button(make("span", "", name), () => (model ? pick(path) : browse(box, path)));
    if (model) entry.append(badge(model, "dl-good"));
    return entry;
  });
  const up = listing.parent && Object.assign(button("Up"), { onclick: () => browse(box, listing.parent) });
  const [choose, leave] = [button("Choose", () => pick(listing.path)), button("Close", close)];
  const rest = listing.more ? `${listing.more} more are not shown. Type the path instead.` : !entries.length && "No folders or GGUF files here.";
  place.replaceChildren(line("", listing.path, up, choose, leave), make("div", "dl-folders", ...entries, rest && make("p", "", rest)));
  (entries[0] || up || leave).focus();
}

byId("models-other").oninput = clearVerdict;
byId("models-other").onsubmit = (event) => {
  event.preventDefault();
  check();
};
for (const browser of panel.querySelectorAll("[data-browse]")) {
  const box = boxes[browser.dataset.browse];
  browser.onclick = () => browse(box, box.value);
}
