// The Models panel (ui/routes/models.py). Gradio runs this with `element` in scope.
// Names and messages reach the page only as text nodes.
const part = (id) => element.querySelector("#" + id);
const panel = part("models-panel");
const [modelBox, draftBox] = [part("other-model"), part("other-draft")];
const POLL_MS = 400;

function make(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), className ? { className } : {});
  node.append(...children.filter(Boolean));
  return node;
}
const button = (label, onclick, className) => Object.assign(make("button", className, label), { type: "button", onclick });
const note = (text, ...actions) => make("div", "dl-note dl-error dl-line", make("span", "", text), ...actions);
const shortName = (model) => model.replace(/[\\/]+$/, "").split(/[\\/]/).pop();
const samePair = (one, other) => one?.model === other.model && one?.draft === other.draft;

async function ask(route, body) {
  const post = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  try {
    const answer = await (await fetch("/ui/models" + route, body ? post : {})).json();
    return answer.error ? { problem: answer.error.message, lost: true } : answer;
  } catch {
    return { problem: "Draftlight did not answer. Is it still running?", lost: true };
  }
}

let activity = {};
let refused = ""; // why the last click did nothing
async function act(route, body = {}) {
  refused = (await ask(route, body)).problem ?? "";
  await refresh(true);
}
const switchTo = ({ model, draft }) => act("/switch", { model, draft });

// What is under way. Built once and updated in place, so that a half-made click survives.
function activityView(inPanel) {
  const [label, amount, bar] = [make("span"), make("span"), make("progress")];
  bar.setAttribute("aria-label", "Loading");
  const loading = make("div", "dl-loading", label, amount, bar);
  const [hint, problemText] = [make("span"), make("span")];
  const quick = button("", () => switchTo(activity.quick_start), "dl-primary dl-quick-start");
  const choose = button("Choose a model", open);
  const cancel = button("Cancel", () => act("/cancel"), "dl-cancel");
  const offers = make("div", "dl-line dl-offers", hint, quick, choose, cancel);
  const dismiss = button("Dismiss", () => act("/dismiss"));
  const problem = make("div", "dl-note dl-error dl-line", problemText, dismiss);
  const root = make("div", "dl-activity");

  function update() {
    const { progress, current, cancellable, quick_start: offer, failure } = activity;
    label.textContent = progress?.label ?? "";
    amount.textContent = progress?.amount ?? "";
    if (progress?.share == null) bar.removeAttribute("value");
    else bar.value = progress.share;
    quick.textContent = offer ? "Quick start" + (offer.download ? ` (${offer.download})` : "") : "";
    if (offer) hint.textContent = `${progress ? "In a hurry? " : ""}${shortName(offer.model)} is a small model to try first.`;
    else hint.textContent = current && progress ? `You can chat with ${shortName(current.model)} meanwhile.` : "";
    problemText.textContent = refused || activity.problem || (inPanel && failure) || "";
    quick.hidden = !offer;
    choose.hidden = inPanel || !failure;
    cancel.hidden = !cancellable || !(inPanel || current || progress?.downloading || activity.coming);
    dismiss.hidden = !(refused || activity.problem);
    const shown = [
      problemText.textContent && problem,
      progress && (inPanel || current) && loading, // with no model, the page's own banner has the bar
      !(quick.hidden && choose.hidden && cancel.hidden) && offers,
    ].filter((node) => node && (panel.open || !inPanel));
    if (shown.length !== root.children.length || shown.some((node, i) => node !== root.children[i])) {
      root.replaceChildren(...shown);
    }
  }
  return { root, update };
}
const views = [activityView(true), activityView(false)];
part("models-activity").append(views[0].root);

function row(model, badges, details, ...actions) {
  const title = make("div", "dl-row-title", Object.assign(make("b", "", shortName(model)), { title: model }), ...badges);
  const item = make("li", "", make("div", "dl-row-text", title, ...details), make("div", "dl-row-actions", ...actions));
  item.dataset.model = model;
  return item;
}
const badge = (text, kind = "") => make("span", "dl-badge " + kind, text);
const detail = (...facts) => make("p", "", facts.filter(Boolean).join(" · "));

function useButton(pair, label, className) {
  // The first load has no `coming`, but its download names its models.
  const isFirst = !activity.coming && activity.progress?.downloading && activity.progress.label.split(" ").includes(pair.model);
  if (isFirst || samePair(activity.coming, pair)) return badge("On its way");
  if (samePair(activity.current, pair)) return badge("In use", "dl-good");
  return button(label, () => switchTo(pair), className);
}

function pairRow(pair) {
  const badges = [
    pair.recommended && badge("Best for this machine", "dl-good"),
    pair.slow_here && badge("For GPUs"),
    !pair.has_run && badge("Never run on real weights", "dl-caution"),
  ];
  const download = pair.download ? `${pair.download} to download` : "On disk";
  const details = [
    detail(`Draft: ${shortName(pair.draft)}`, pair.licence),
    detail(download[0].toUpperCase() + download.slice(1), pair.fits && pair.memory),
    !pair.fits && make("p", "dl-caution", pair.memory),
  ];
  const use = useButton(pair, pair.download ? "Download" : "Use", pair.recommended ? "dl-primary" : "");
  return row(pair.model, badges, details, pair.fits ? use : badge("Too large"));
}

let confirming = null; // the model whose removal is being asked about, kept when the list is redrawn
function stopConfirming() {
  confirming = null;
  panel.querySelector(".dl-confirm")?.remove();
}

function storedRow(stored, warning) {
  const remove = () => {
    stopConfirming();
    act("/remove", { model: stored.model });
  };
  const keep = button("Keep", stopConfirming);
  const answers = [button("Remove " + stored.size, remove, "dl-danger"), keep];
  const question = make("div", "dl-note dl-line dl-confirm", make("span", "", warning), ...answers);
  const confirm = () => {
    stopConfirming();
    confirming = stored.model;
    item.append(question);
    keep.focus();
  };
  const item = row(
    stored.model,
    [!stored.ready && badge("Incomplete", "dl-caution")],
    [detail(stored.model.includes("/") && stored.model.split("/")[0], stored.size)],
    activity.current?.model !== stored.model && useButton(stored, stored.ready ? "Use" : "Resume"),
    stored.in_use
      ? badge(activity.current?.model === stored.model ? "In use" : "Drafting", "dl-good")
      : button("Remove", confirm),
  );
  if (confirming === stored.model && !stored.in_use) item.append(question);
  return item;
}

function showLibrary(library) {
  part("models-machine").textContent = library.problem ?? library.machine;
  if (library.problem) return;
  const stored = library.stored.map((each) => storedRow(each, library.shared));
  part("models-pairs").replaceChildren(...library.pairs.map(pairRow));
  part("models-stored").replaceChildren(...stored);
  part("models-cache").textContent = (stored.length ? "Kept in " : "Nothing yet. Models are kept in ") + library.cache;
}

// Polls only while something is under way or the panel is open.
let timer;
let listed = ""; // the state that the lists were drawn for
let latest = 0;
async function refresh(relist = false) {
  clearTimeout(timer);
  if (relist) listed = "";
  const turn = ++latest;
  const answer = await ask("/activity");
  if (turn !== latest) return;
  activity = answer.lost ? {} : answer;
  views.forEach((view) => view.update());
  const { current, coming, measured, cancellable, progress } = activity;
  const state = JSON.stringify([current, coming, measured, cancellable, progress?.downloading]);
  if (panel.open && state !== listed) {
    const library = await ask("");
    if (turn !== latest) return;
    listed = state;
    showLibrary(library);
  }
  if (!document.hidden && (panel.open || progress)) timer = setTimeout(refresh, POLL_MS);
}

function open() {
  panel.showModal();
  refresh(true);
}

let checks = 0;
function clearVerdict() {
  checks++;
  part("models-verdict").replaceChildren();
}

async function check() {
  const turn = ++checks;
  const verdict = part("models-verdict");
  verdict.replaceChildren(make("p", "", "Checking…"));
  const answer = await ask("/check", { model: modelBox.value, draft: draftBox.value });
  if (turn !== checks) return;
  if (answer.problem) {
    const lookup = () => {
      draftBox.value = "";
      check();
    };
    verdict.replaceChildren(note(answer.problem, answer.offer_lookup && button("Use lookup", lookup)));
  } else {
    const drafting = answer.draft ? `${shortName(answer.draft)} can draft for it.` : "Drafts will come from context lookup.";
    const download = answer.download ? `${answer.download} to download.` : "Nothing to download.";
    const text = `${shortName(answer.model)} fits, in ${answer.memory}. ${drafting} ${download}`;
    const use = () => {
      clearVerdict();
      switchTo(answer);
    };
    const action = button(answer.download ? "Download" : "Use", use, "dl-primary");
    verdict.replaceChildren(make("div", "dl-note dl-fine dl-line", make("span", "", text), action));
  }
  verdict.scrollIntoView({ block: "nearest" });
}

async function browse(box, path) {
  const listing = await ask("/folders", { path });
  const place = part("models-folders");
  if (listing.problem) return part("models-verdict").replaceChildren(note(listing.problem));
  const pick = (chosen) => {
    box.value = chosen;
    place.replaceChildren();
    clearVerdict();
    box.focus();
  };
  const entries = listing.folders.map((folder) => {
    const entry = button(folder.name, () => (folder.is_model ? pick(folder.path) : browse(box, folder.path)));
    if (folder.is_model) entry.append(badge("Model", "dl-good"));
    return entry;
  });
  const up = listing.parent && button("Up", () => browse(box, listing.parent));
  const [choose, close] = [button("Choose", () => pick(listing.path)), button("Close", () => place.replaceChildren())];
  const rest = listing.more ? `${listing.more} more are not shown. Type the path instead.` : !entries.length && "No folders here.";
  place.replaceChildren(
    make("div", "dl-line", make("span", "", listing.path), up, choose, close),
    make("div", "dl-folders", ...entries, rest && make("p", "", rest)),
  );
  (entries[0] || up || close).focus();
}

part("open-models").onclick = open;
part("close-models").onclick = () => panel.close();
panel.onclose = () => {
  stopConfirming();
  views[0].update();
};
panel.onmousedown = (event) => event.target === panel && panel.close(); // the backdrop
part("models-other").oninput = clearVerdict;
part("models-other").onsubmit = (event) => {
  event.preventDefault();
  check();
};
for (const browser of element.querySelectorAll("[data-browse]")) {
  const box = part(browser.dataset.browse);
  browser.onclick = () => browse(box, box.value);
}
document.addEventListener("visibilitychange", () => document.hidden || refresh());

// Gradio mounts the page's components one at a time.
(function attachOnceMounted() {
  const [banner, label] = [document.querySelector(".dl-banner"), document.getElementById("model")];
  if (!banner || !label) return setTimeout(attachOnceMounted, 30);
  banner.after(views[1].root);
  // The stream rewrites the label whenever a load starts or ends, whichever tab asked for it.
  new MutationObserver(() => refresh()).observe(label, { childList: true, subtree: true });
  refresh();
})();
