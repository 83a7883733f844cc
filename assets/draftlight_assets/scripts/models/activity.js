// What is under way, in the panel and under the page's banner.
import { byId } from "../dom.js";
import { ask, button, errorNote, line, make, panel } from "./parts.js";

/** @type {Fields} */
export let activity = {};
let suggested = null; // a pair on disk, for a page that has no model
let refused = ""; // why the last click did nothing
export const changes = new EventTarget();

export async function act(/** @type {string} */ route, body = {}) {
  refused = (await ask(route, body)).problem ?? "";
  showActivity();
  changes.dispatchEvent(new Event("change"));
}
/** @param {Fields} pair */
export const switchTo = ({ model, draft, on_disk, mend, smaller }) => act("/switch", { model, draft, on_disk, mend, ...smaller?.settings });

// It is built once and updated in place, so that a half-made click survives.
function activityView(inPanel) {
  const [label, amount, bar] = [make("span"), make("span"), make("progress")];
  bar.setAttribute("aria-label", "Loading");
  const loading = make("div", "dl-loading", label, amount, bar);
  const quick = button("", () => switchTo(activity.quick_start), "dl-quick-start");
  const again = button("", () => (activity.resume ? switchTo(activity.resume) : act("/reload")));
  const choose = Object.assign(button("Choose a model", () => {}), { name: "open-models" });
  const cancel = button("Cancel", () => act("/cancel"), "dl-cancel");
  const atHand = button("Use it", () => switchTo(suggested), "dl-primary");
  const buttons = [atHand, quick, again, choose, cancel];
  const offers = line("dl-offers", "", ...buttons);
  const dismiss = button("Dismiss", () => act("/dismiss"));
  const problem = errorNote("", dismiss);
  const root = make("div", "dl-activity");

  /** @param {Fields} now */
  function hint({ progress, current, quick_start: offer }) {
    if (!atHand.hidden) return `You already have ${suggested.title}, in ${suggested.keeper}.`;
    if (!quick.hidden) return `${progress ? "In a hurry? " : ""}${offer.title} is a small model to try first.`;
    return current && progress ? `You can chat with ${current.title} meanwhile.` : "";
  }

  function update() {
    const { progress, current, cancellable, is_switch, quick_start: offer, failure, resume } = activity;
    const isAtHand = !inPanel && suggested && !current && (failure || (progress?.downloading && !is_switch));
    label.textContent = progress?.label ?? "";
    amount.textContent = progress?.amount ?? "";
    if (progress?.share == null) bar.removeAttribute("value");
    else bar.value = progress.share;
    quick.textContent = offer ? `Quick start${offer.download ? ` (${offer.download})` : ""}` : "";
    again.textContent = resume ? "Resume" : "Try again";
    again.title = resume?.model ?? "";
    problem.firstChild.textContent = refused || activity.problem || (inPanel && failure) || "";
    atHand.hidden = !isAtHand || suggested.model === offer?.model;
    quick.hidden = !offer || offer.model === resume?.model || (!atHand.hidden && offer.download);
    quick.classList.toggle("dl-primary", atHand.hidden);
    again.hidden = !failure;
    choose.hidden = inPanel || !(failure || isAtHand);
    cancel.hidden = !cancellable || !(inPanel || current || progress?.downloading || is_switch);
    dismiss.hidden = !(refused || activity.problem);
    offers.firstChild.textContent = hint(activity);
    const shown = [
      problem.firstChild.textContent && problem,
      progress && (inPanel || current) && loading, // with no model, the page's own banner has the bar
      buttons.some((each) => !each.hidden) && offers,
    ].filter((node) => node && (panel.open || !inPanel));
    if (shown.length !== root.children.length || shown.some((node, i) => node !== root.children[i])) {
      root.replaceChildren(...shown);
    }
  }
  return { root, update };
}
const views = [activityView(true), activityView(false)];
byId("models-activity").append(views[0].root);
document.querySelector(".dl-banner").after(views[1].root);

export function showActivity(latest = activity, onDisk = suggested) {
  [activity, suggested] = [latest, onDisk];
  for (const view of views) view.update();
}
