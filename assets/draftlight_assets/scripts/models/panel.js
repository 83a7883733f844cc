// Opening and closing the Models panel, and keeping its lists current.
import "./other.js";
import { byId, on } from "../dom.js";
import { onPatch } from "../stream.js";
import { act, activity, changes, showActivity } from "./activity.js";
import { forgetPicks, refreshCatalogue, refreshOnDisk } from "./lists.js";
import { panel } from "./parts.js";
import { refreshSettings } from "./settings.js";

function relist() {
  if (panel.open) for (const refresh of [refreshSettings, refreshCatalogue]) refresh();
  if (panel.open || activity.failure || (!activity.current && activity.progress?.downloading)) refreshOnDisk();
}
changes.addEventListener("change", relist);

let listed = ""; // the state that the lists were drawn for
onPatch("models", (latest) => {
  showActivity(latest);
  const { current, coming, measured, cancellable, progress, settings, unloaded } = latest;
  const state = JSON.stringify([current, coming, measured, cancellable, progress?.downloading, settings, unloaded]);
  Object.assign(byId("unload"), { hidden: !current || cancellable, textContent: unloaded ? "Load" : "Unload" });
  if (state !== listed && settings) relist(); // it has none while the app is not running
  listed = state;
});

on("click", "#open-models, [name=open-models]", () => {
  panel.showModal();
  showActivity();
  relist();
});
on("click", "#unload", (_, event) => event.detail < 2 && act(activity.unloaded ? "/load" : "/unload"));
on("click", "#close-models", () => panel.close());
panel.addEventListener("close", () => {
  forgetPicks();
  showActivity();
});
// The second click of a double click on Models lands on the backdrop.
panel.onmousedown = (event) => event.target === panel && event.detail < 2 && panel.close();
