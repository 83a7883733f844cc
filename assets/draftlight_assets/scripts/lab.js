// The dialog for the race, the sweep of k, the comparison of drafts and "How it works". The server runs them (lab/).
const resultsOf = (kind) => byId("lab").querySelector(`[data-page=${kind}] .dl-results`);

const tabOf = (kind) => byId("lab").querySelector(`[data-tab=${kind}]`);
const openPage = () => byId("lab").querySelector("[data-page]:not([hidden])");

function openLab(kind) {
  const lab = byId("lab");
  for (const page of lab.querySelectorAll("[data-page]")) page.hidden = page.dataset.page !== kind;
  for (const tab of lab.querySelectorAll("[data-tab]")) {
    Object.assign(tab, { ariaSelected: tab === tabOf(kind), tabIndex: tab === tabOf(kind) ? 0 : -1 });
  }
  if (!lab.open) {
    (byId(kind) ?? byId("tune")).focus(); // the dialog gives the focus back to where it was
    lab.showModal();
  }
  tabOf(kind).focus();
  lab.querySelector(".dl-lab-body").scrollTop = 0;
}
function run(kind) {
  if (kind === "how") post("lab/draw");
  else act({ name: kind });
}

on("click", "#race, #tune", (button) => {
  openLab(button.id);
  run(button.id);
});
on("click", "#how", () => openLab("how"));
on("click", "#lab [data-tab]", (tab) => openLab(tab.dataset.tab));
on("keydown", "#lab [data-tab]", (tab, event) => {
  const next = stepped([...tab.parentNode.children], tab, event);
  if (next) openLab(next.dataset.tab);
});
on("click", "#lab [data-run]", (button) => run(button.closest("[data-page]").dataset.page));
on("click", "[data-lab-cancel]", () => post("lab/cancel"));
on("click", "#close-lab", () => byId("lab").close());
on("click", "#replay", play);
mounted.then(() => byId("lab").addEventListener("close", () => post("lab/cancel")));

// No experiment outlives its page unseen. A reload shows how far it got.
addEventListener("pagehide", () => {
  if (!byId("lab").open) return;
  sessionStorage.draftlightLab = openPage().dataset.page;
  navigator.sendBeacon(address("lab/cancel"));
});
mounted.then(() => {
  if (sessionStorage.draftlightLab) openLab(sessionStorage.draftlightLab);
  sessionStorage.removeItem("draftlightLab");
});

let shownKind = null;
onPatch("lab", (lab) => {
  if (!lab) return;
  const [kind, html] = lab;
  const results = resultsOf(kind);
  const isNew = !results.querySelector("[data-state=running]");
  // Starting one experiment cancels the one before, which says no more.
  if (shownKind && kind !== shownKind) resultsOf(shownKind).querySelector("[data-state=running]")?.remove();
  shownKind = kind;
  show(results, html);
  if (!byId("lab").open) return;
  if (document.activeElement === document.body) openPage().querySelector("[data-run]").focus(); // Cancel has gone
  if (kind === "race") play();
  // The charts lie under a page of text. In a small window, the second lane lies under the first.
  const toWatch = kind === "how" ? isNew && results : results.querySelector(".dl-lanes");
  if (toWatch) toWatch.scrollIntoView({ block: "nearest" });
});

function useK(k) {
  setSwitch("speculation", k !== "0");
  if (Number(k)) setField(document.querySelector("#k input[type=range]"), k);
  if (k !== "0") setSwitch("auto_k", k === "auto");
  byId("lab").close();
}
on("click", "#apply-k", ({ dataset: { k } }) => useK(k));

on("click", "[data-use-drafter]", async ({ dataset: { useDrafter, k, model, draft } }) => {
  const keepsAuto = byId("keep-auto").checked;
  if (draft && !(await post("models/switch", { model, draft }))) return;
  changeSetting("drafter", keepsAuto && useDrafter === "model" ? "auto" : useDrafter);
  useK(keepsAuto ? "auto" : k);
});

// Shows each token at the moment at which it was recorded.
let frame;
function play() {
  cancelAnimationFrame(frame);
  const began = performance.now();
  const lanes = [...document.querySelectorAll(".dl-lane")].map((lane) => {
    const waiting = [...lane.querySelectorAll("[data-at]")];
    for (const span of waiting) span.hidden = true;
    return { lane, waiting, end: Number(lane.dataset.clock) };
  });
  (function advance() {
    const now = (performance.now() - began) / 1000;
    for (const { lane, waiting, end } of lanes) {
      const count = waiting.length;
      while (waiting.length && waiting[0].dataset.at <= now) waiting.shift().hidden = false;
      const text = lane.querySelector(".dl-lane-text");
      if (waiting.length < count) text.scrollTop = text.scrollHeight;
      lane.querySelector("[role=timer]").textContent = `${Math.min(now, end).toFixed(3)} s`;
      lane.toggleAttribute("data-finished", now >= end);
    }
    if (lanes.some(({ end }) => now < end)) frame = requestAnimationFrame(advance);
  })();
}
