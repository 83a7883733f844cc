// The dialogs for tuning and "How it works". The server runs their experiments (lab/), and only when asked.
import { act } from "./composer.js";
import { byId, on, show } from "./dom.js";
import { address, post } from "./requests.js";
import { fetchSettings } from "./settings.js";
import { onPatch } from "./stream.js";

on("click", "#tune", () => byId("tuning").showModal());
on("click", "#how", () => byId("explaining").showModal());
on("click", ".dl-lab [data-close]", (button) => button.closest("dialog").close());
on("click", "#draw", () => post("lab/draw"));
on("click", "[data-lab-cancel]", () => post("lab/cancel"));
on("click", "#replay", play);
on("click", "[data-lab]", async ({ dataset: { lab: name } }) => {
  if (!(await act({ name })) || name !== "use") return;
  fetchSettings();
  byId("tuning").close();
});

// No experiment outlives its dialog unseen.
for (const dialog of document.querySelectorAll(".dl-lab")) dialog.addEventListener("close", () => post("lab/cancel"));
addEventListener("pagehide", () => document.querySelector(".dl-lab[open]") && navigator.sendBeacon(address("lab/cancel")));

const drawn = {};
onPatch("lab", (byKind) => {
  for (const results of document.querySelectorAll("[data-results]")) {
    const kind = results.dataset.results;
    const html = byKind[kind] ?? "";
    if (html === drawn[kind]) continue;
    const isNew = !results.querySelector("[data-state=running]");
    drawn[kind] = html;
    show(results, html);
    if (!html || !results.closest("dialog[open]")) continue;
    if (document.activeElement === document.body) results.previousElementSibling.querySelector("button").focus(); // Cancel has gone
    if (kind === "race") play();
    (results.querySelector(".dl-lanes") ?? (isNew ? results : null))?.scrollIntoView({ block: "nearest" });
  }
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
      while (waiting.length && Number(waiting[0].dataset.at) <= now) waiting.shift().hidden = false;
      const text = lane.querySelector(".dl-lane-text");
      if (waiting.length < count) text.scrollTop = text.scrollHeight;
      lane.querySelector("[role=timer]").textContent = `${Math.min(now, end).toFixed(3)} s`;
      lane.toggleAttribute("data-finished", now >= end);
    }
    if (lanes.some(({ end }) => now < end)) frame = requestAnimationFrame(advance);
  })();
}
