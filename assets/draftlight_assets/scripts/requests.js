// Asks the server. Changes go one at a time, so that they arrive in the order in which the user made them.
import { uniqueName } from "./dom.js";
import { clearProblem, showProblem } from "./problems.js";

const MAX_BODY_BYTES = 4 << 20; // as in web/guard.py, which would cut the request off
export const NO_ANSWER = { problem: "Draftlight did not answer. Is it still running?", cause: "connection" };

// The id rests in storage only between a page and its reload, so a duplicated tab gets its own.
const tabId = sessionStorage.draftlightTab || uniqueName();
const takeTabId = () => sessionStorage.removeItem("draftlightTab");
takeTabId();
addEventListener("pageshow", takeTabId);
addEventListener("pagehide", () => (sessionStorage.draftlightTab = tabId));

/** @type {(route: string, query?: Fields) => string} */
export const address = (route, query) => `/ui/${route}?${new URLSearchParams({ tab: tabId, ...query })}`;

/** An answer that has a `problem` is a refusal. @type {(route: string, query?: Fields, options?: RequestInit) => Promise<Answer>} */
export async function answerTo(route, query, options) {
  try {
    const response = await fetch(address(route, query), options);
    if (response.ok) return (await response.json()) ?? {};
    const { error } = await response.json().catch(() => ({}));
    if (response.status === 401) return { problem: error.message, cause: "connection" }; // so typed text waits
    return { problem: error?.message ?? `Draftlight failed with status ${response.status}. Try reloading the page.` };
  } catch {
    return NO_ANSWER;
  }
}

/** @type {(route: string, fields: Fields) => Promise<Answer>} */
export async function answerToJson(route, fields) {
  const body = new Blob([JSON.stringify(fields)], { type: "application/json" });
  if (body.size <= MAX_BODY_BYTES) return answerTo(route, {}, { method: "POST", body });
  return { problem: "That text is too long to keep or send: the limit is 4 MiB. Shorten it.", cause: "text" };
}

// Gives null, and shows why, for a refusal.
export function accepted(/** @type {Answer} */ answer) {
  if (answer.problem) showProblem(answer.problem, answer.cause);
  return answer.problem ? null : answer;
}

/** @type {Promise<unknown>} */
let lastInLine = Promise.resolve();
/** @type {<Result>(task: () => Promise<Result>) => Promise<Result>} */
export function inLine(task) {
  const done = lastInLine.then(task);
  lastInLine = done.catch(reportError);
  return done;
}

export const ask = async (/** @type {string} */ route, query = {}) => accepted(await answerTo(route, query));

// A request about a visit names its chat, which is known by the time that its turn comes (unsent.js).
export const about = (/** @type {Visit} */ visit, /** @type {Fields} */ fields) => (visit ? { chat: visit.chat, ...fields } : fields);

export function post(/** @type {string} */ route, fields = {}, visit = null) {
  return inLine(async () => {
    clearProblem();
    return accepted(await answerToJson(route, about(visit, fields)));
  });
}

// What the user has typed or set waits here until the app has taken it, through a restart or a reload.
/** @type {Map<string, Change>} */
const unkept = new Map(JSON.parse(sessionStorage.draftlightUnkept ?? "[]"));
sessionStorage.removeItem("draftlightUnkept");
addEventListener("pagehide", () => {
  const changes = [...unkept].map(([key, { route, fields, visit }]) => [key, { route, fields: about(visit, fields) }]);
  const fitting = changes.filter((change) => JSON.stringify(change).length < MAX_BODY_BYTES);
  sessionStorage.draftlightUnkept = JSON.stringify(fitting);
});

// A later change under the same key replaces one that is still waiting.
export function keep(/** @type {string} */ key, /** @type {Change} */ change) {
  unkept.set(key, change);
  inLine(() => deliver(key));
}

export const isUnkept = (/** @type {string} */ key) => unkept.has(key);

async function deliver(/** @type {string} */ key) {
  const change = unkept.get(key);
  if (!change || change.visit?.chat === null) return;
  const answer = await answerToJson(change.route, about(change.visit, change.fields));
  if (answer.cause === "connection") return;
  if (unkept.get(key) === change) unkept.delete(key);
  if (accepted(answer)) change.whenKept?.(answer);
}

export function deliverAll() {
  for (const key of unkept.keys()) inLine(() => deliver(key));
}
