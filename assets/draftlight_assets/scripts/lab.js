// The dialog for the race, the sweep of k and "How it works". The server runs them (lab/).
const resultsOf = (kind) => byId("lab").querySelector(`[data-page=${kind}] .dl-results`);

function openLab(kind) {
  const lab = byId("lab");
  for (const page of lab.querySelectorAll("[data-page]")) page.hidden = page.dataset.page !== kind;
  for (const tab of lab.querySelectorAll("[data-tab]")) tab.ariaSelected = tab.dataset.tab === kind;
  if (!lab.open) lab.showModal();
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
on("click", "#lab [data-run]", (button) => run(button.closest("[data-page]").dataset.page));
on("click", "[data-lab-cancel]", () => post("lab/cancel"));
on("click", "#close-lab", () => byId("lab").close());
on("click", "#replay", play);
mounted.then(() => byId("lab").addEventListener("close", () => post("lab/cancel")));
onPatch("problem", ([problem]) => problem && byId("lab").close()); // it shows behind the dialog

let shownKind = null;
onPatch("lab", (lab) => {
  if (!lab) return;
  const [kind, html] = lab;
  // Starting one experiment cancels the one before, which says no more.
  if (shownKind && kind !== shownKind) resultsOf(shownKind).querySelector("[data-state=running]")?.remove();
  show(resultsOf((shownKind = kind)), html);
  if (kind === "race" && byId("lab").open) play();
});

on("click", "#apply-k", ({ dataset: { k } }) => {
  setSwitch("speculation", k !== "0");
  if (Number(k)) setField(document.querySelector("#k input[type=range]"), k);
  if (k !== "0") setSwitch("auto_k", k === "auto");
  byId("lab").close();
});

// Shows each token at the moment at which it was recorded.
let frame;
function play() {
  cancelAnimationFrame(frame);
  const began = performance.now();
  const lanes = [...document.querySelectorAll(".dl-lane")].map((lane) => {
    const waiting = [...lane.querySelectorAll("[data-at]")];
    for (const span of waiting) span.hidden = true;
    return { lane, waiting, end: Number(waiting.at(-1)?.dataset.at ?? 0) };
  });
  (function advance() {
    const now = (performance.now() - began) / 1000;
    for (const { lane, waiting, end } of lanes) {
      const count = waiting.length;
      while (waiting.length && waiting[0].dataset.at <= now) waiting.shift().hidden = false;
      const text = lane.querySelector(".dl-lane-text");
      if (waiting.length < count) text.scrollTop = text.scrollHeight;
      lane.querySelector("output").value = `${Math.min(now, end).toFixed(1)} s`;
      lane.toggleAttribute("data-finished", !waiting.length);
    }
    if (lanes.some(({ waiting }) => waiting.length)) frame = requestAnimationFrame(advance);
  })();
}
