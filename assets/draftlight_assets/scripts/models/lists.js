// The two lists: the models on this machine, and the catalogue.
import { byId } from "../dom.js";
import { act, activity, showActivity, switchTo } from "./activity.js";
import { badge, button, detail, fill, latestOnly, line, make, panel, placement, row, samePair, tooLarge } from "./parts.js";

const ROWS_UNFOLDED = 6;

function useButton(pair, label, className) {
  if (samePair(activity.coming, pair)) return badge("On its way");
  if (samePair(activity.current, pair)) return badge("In use", "dl-good");
  if (pair.fits === false && !pair.smaller) return badge("Too large");
  return button(pair.smaller ? `${label} that way` : label, () => switchTo(pair), className);
}

function fillFolded(details, label, rows) {
  details.hidden = !rows.length;
  details.firstChild.textContent = label;
  fill(details.lastChild, rows);
}
const counted = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;

function pairRow(pair) {
  const badges = [
    pair.recommended && badge("Best for this machine", "dl-good"),
    !pair.has_run && badge("Never run on real weights", "dl-caution"),
  ];
  const download = pair.download ? `${pair.download} to download` : "On disk";
  const details = [
    detail(`Draft: ${pair.drafting}`, pair.licence),
    detail(download[0].toUpperCase() + download.slice(1), pair.fits && pair.memory),
    placement(pair),
    tooLarge(pair),
  ];
  const use = useButton(pair, pair.download ? "Download" : "Use", pair.recommended ? "dl-primary" : "");
  return row(pair.model, pair.title, badges, details, use);
}

export const refreshCatalogue = latestOnly("", ({ problem, machine, pairs }) => {
  byId("models-machine").textContent = problem ?? machine;
  if (problem) return;
  const [list, folded] = byId("models-pairs").children;
  const forGpus = pairs.filter((pair) => pair.slow_here);
  fill(list, pairs.filter((pair) => !pair.slow_here).map(pairRow));
  fillFolded(folded, `${counted(forGpus.length, "larger pair")}, for GPUs`, forGpus.map(pairRow));
});

let onDisk = null;
const draftsPicked = new Map(); // by model
let confirming = null; // the model whose removal is being asked about

export function forgetPicks() {
  confirming = null;
  draftsPicked.clear();
  showOnDisk();
}

function confirmRemoval(model) {
  const asked = confirming ?? model;
  confirming = model;
  showOnDisk();
  const item = [...panel.querySelectorAll("li")].find((each) => each.dataset.model === (model ?? asked));
  item?.querySelector(model ? ".dl-confirm button:last-child" : ".dl-remove")?.focus();
}

function removalQuestion(stored) {
  const remove = () => {
    confirmRemoval(null);
    act("/remove", { model: stored.model });
  };
  const answers = [button(`Remove ${stored.size}`, remove, "dl-danger"), button("Keep", () => confirmRemoval(null))];
  return line("dl-note dl-confirm", onDisk.shared, ...answers);
}

function draftPicker(stored, pair) {
  if (stored.pairs.length < 2) return detail(`No draft on disk suits it, so it drafts by ${pair.label[0].toLowerCase()}${pair.label.slice(1)}`);
  const select = make("select", "", ...stored.pairs.map((each) => new Option(each.label, each.draft ?? "")));
  select.value = pair.draft ?? "";
  select.setAttribute("aria-label", `Draft for ${stored.title}`);
  select.onchange = () => {
    draftsPicked.set(stored.model, select.value || null);
    showOnDisk();
  };
  return make("label", "dl-draft", "Draft", select);
}

function storedRow(stored) {
  const { model, resume, role } = stored;
  const pair = stored.pairs.find((each) => each.draft === draftsPicked.get(model)) ?? stored.pairs[0];
  const details = [detail(...stored.facts, pair?.fits && pair.memory), stored.problem && make("p", "dl-caution", stored.problem)];
  const fault = stored.damaged ? "Damaged" : !stored.ready && "Incomplete";
  const badges = [fault && badge(fault, "dl-caution"), role === "Drafting" && badge(role, "dl-good")];
  const actions = [];
  if (resume) {
    details.push(detail(resume.model !== model ? `The draft for ${resume.title}` : resume.draft && `Draft: ${resume.draft_title}`));
    actions.push(stored.damaged ? useButton({ ...resume, mend: "yes" }, "Download again") : useButton(resume, "Resume"));
  }
  if (pair) {
    // It may be in use under another name, such as its snapshot's path, or with a draft that is not listed.
    const isInUse = role === "In use" && !draftsPicked.has(model);
    details.push(!isInUse && (tooLarge(pair) || placement(pair)), !resume && draftPicker(stored, pair));
    actions.push(isInUse ? badge(role, "dl-good") : useButton(pair, "Use"));
  }
  if (stored.removable && !role) actions.push(button("Remove", () => confirmRemoval(model), "dl-remove"));
  const item = row(model, stored.title, badges, details, ...actions);
  if (confirming === model && !role) item.append(removalQuestion(stored));
  return item;
}

function showOnDisk() {
  if (!onDisk) return;
  const filter = byId("models-filter");
  filter.hidden = onDisk.models.length <= ROWS_UNFOLDED && !filter.value;
  const words = filter.value.toLowerCase().split(/\s+/);
  const shown = onDisk.models.filter(({ model, facts }) => words.every((word) => `${model} ${facts}`.toLowerCase().includes(word)));
  const unusable = shown.filter((each) => each.problem);
  const rows = shown.filter((each) => !each.problem).map(storedRow);
  const rest = rows.splice(ROWS_UNFOLDED);
  const [list, folded] = byId("models-stored").children;
  fill(list, rows);
  fillFolded(folded, `${rest.length} more`, rest);
  fillFolded(byId("models-refused"), `${counted(unusable.length, "model")} that Draftlight cannot run`, unusable.map(storedRow));
  const none = onDisk.models.length ? "No model matches. " : "No model is here yet. ";
  byId("models-cache").textContent =
    `${shown.length ? "" : none}LM Studio's and Ollama's models are read in place. Downloads go to ${onDisk.cache}`;
}

export const refreshOnDisk = latestOnly("/on-disk", (answer) => {
  if (answer.problem) return byId("models-cache").replaceChildren(answer.problem);
  onDisk = answer;
  showOnDisk();
  showActivity(activity, answer.suggested);
});
byId("models-filter").oninput = showOnDisk;
