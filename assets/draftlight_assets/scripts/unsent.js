// The page's one home for unsent text. The boxes only show it, and the server saves it (chats/composer.py).
import { uniqueName } from "./dom.js";
import { showProblem } from "./problems.js";
import { answerToJson, inLine, isUnkept, keep } from "./requests.js";
import { onPatch } from "./stream.js";

export const joined = (/** @type {string[]} */ ...texts) => texts.filter(Boolean).join("\n");
const textKey = (/** @type {Visit} */ visit, /** @type {string} */ place) => `text ${visit.id} ${place}`;
export const textsChanged = new EventTarget();
const redraw = () => textsChanged.dispatchEvent(new Event("change"));

// A visit to a chat begins at the click, before the server has named the chat,
// so that whatever is typed or sent from then on goes to the chat that the user asked for.
/** @type {Visit} */
export let shown;
export function beginVisit() {
  shown = { id: uniqueName(), chat: null, texts: {}, stamps: {}, takenBack: {} };
  redraw();
  return shown;
}
beginVisit();

/** @type {(visit: Visit, saved: Fields) => void} */
export function arrive(visit, { chat, texts, stamps }) {
  Object.assign(visit, { chat, stamps: { ...stamps } });
  for (const [place, saved] of Object.entries(texts)) {
    if (place in visit.texts) write(visit, place, joined(saved, visit.texts[place]));
    else visit.texts[place] = saved;
  }
  redraw();
}

/** @type {(visit: Visit, place: string, text: string) => void} */
export function write(visit, place, text) {
  visit.texts[place] = text;
  const fields = {
    place,
    text,
    taken_back: visit.takenBack[place],
    get seen() {
      return visit.stamps[place] ?? 0; // as it stands when this write's turn comes
    },
  };
  // Another tab may have written first, and its text then stays in front (ui/texts.py).
  function whenKept(/** @type {Answer} */ { stamp, missed }) {
    visit.stamps[place] = stamp;
    if (!missed || !(place in visit.texts)) return;
    write(visit, place, joined(missed, visit.texts[place]));
    redraw();
  }
  keep(textKey(visit, place), { route: "unsent/write", visit, fields, whenKept });
}

export function discard(/** @type {string} */ place) {
  delete shown.texts[place];
  keep(textKey(shown, place), { route: "unsent/discard", visit: shown, fields: { place } });
  redraw();
}

/** Takes back a message that could not go after all. @type {(place: string, returned: string[]) => void} */
export function takeBack(place, [id, text, problem]) {
  if (shown.takenBack[place] === id) return;
  shown.takenBack[place] = id;
  write(shown, place, joined(text, shown.texts[place]));
  if (problem) showProblem(problem, "text");
}

// Takes up what another tab, or a preset, has put in the boxes.
// After a restart the page's own text may be the newer, since an app that was killed can lose its last words.
let lastLaunch;
let isRelaunched = false;
onPatch("launch", (launch) => {
  isRelaunched ||= launch !== (lastLaunch ?? launch);
  lastLaunch = launch;
});
onPatch("typed", ({ chat, stamps }) => inLine(() => catchUp(shown, chat, stamps)));

/** @type {(visit: Visit, chat: string, streamedStamps: Fields) => Promise<void>} */
async function catchUp(visit, chat, streamedStamps) {
  const changedIn = (stamps) =>
    Object.keys({ ...visit.stamps, ...stamps }).filter((place) => stamps[place] !== visit.stamps[place] && !isUnkept(textKey(visit, place)));
  if (visit.chat !== chat) return;
  const mayBeAhead = isRelaunched;
  isRelaunched = false;
  if (!changedIn(streamedStamps).length) return;
  const { texts, stamps, problem } = await answerToJson("unsent/texts", { chat });
  if (problem) return;
  for (const place of changedIn(stamps)) {
    const own = visit.texts[place];
    if (mayBeAhead && own && !texts[place]?.includes(own)) write(visit, place, own);
    else {
      visit.stamps[place] = stamps[place];
      if (place in texts) visit.texts[place] = texts[place];
      else delete visit.texts[place];
    }
  }
  redraw();
}
