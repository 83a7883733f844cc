// Follows the server's one stream. Each part of a patch (ui/routes/stream.py) goes to those who asked for it.
import { byId } from "./dom.js";
import { clearProblem } from "./problems.js";
import { address, deliverAll } from "./requests.js";

const RETRY_MS = 1000;
const handlers = [];

/** @type {(name: string, handler: (value: any) => unknown) => void} */
export const onPatch = (name, handler) => void handlers.push([name, handler]);
onPatch("busy", (busy) => busy || clearProblem("busy"));

function apply(/** @type {Fields} */ patch) {
  for (const [name, handler] of handlers) if (name in patch) handler(patch[name]);
}

/** @param {() => Promise<boolean>} join tells the app which chat is open, and says whether it answered */
export function follow(join) {
  let source;
  let retry;
  // A hidden tab lets go: browsers allow six connections to a host, and drawing takes CPU from the model.
  async function connect() {
    clearTimeout(retry);
    deliverAll();
    const hasJoined = await join();
    source?.close();
    if (!hasJoined) return lose();
    clearProblem("connection");
    if (document.hidden) return;
    source = new EventSource(address("events"));
    source.onerror = lose;
    source.onmessage = (event) => apply(JSON.parse(event.data));
  }

  function lose() {
    source?.close(); // its own retry would not first tell a restarted app which chat is open
    clearTimeout(retry);
    retry = setTimeout(connect, RETRY_MS);
    document.body.classList.remove("dl-busy");
    apply({ models: {}, lab: {} });
    if (byId("transcript").querySelector(".dl-banner .dl-error")) return;
    apply({ banner: '<p class="dl-note dl-error">Draftlight is not running. Start it again to go on.</p>' });
  }

  connect();
  // The timer spares most pages that are hidden because they close from joining again.
  document.addEventListener("visibilitychange", () => setTimeout(connect));
  addEventListener("pagehide", () => navigator.sendBeacon(address("leave")));
}
