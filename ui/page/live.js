// Keeps the resources of the present view fresh, and knows when they are not.

import { ApiError, get } from "./api.js";
import { redraw } from "./redraw.js";
import { now, setClock } from "./time.js";

const MIN_PAUSE_MS = 1000;
/** After a refresh, the page rests this many times as long as the refresh took, to spare a slow server. */
const PAUSE_PER_FETCH_TIME = 4;
/** Some findings appear through the passing of time alone. */
const MAX_AGE_MS = 30_000;
const RETRY_MS = 2000;

/** @typedef {import("./api.js").Resource<unknown>[]} Resources */

export const connection = {
  /** @type {Api.Changes["Mode"] | undefined} */
  mode: undefined,
  /** When the view was last known to be current. @type {number | undefined} */
  freshAt: undefined,
  /** Why it is not current now. @type {ApiError | undefined} */
  failure: undefined,
  /** Whether the first reply since the view was opened, or the tab was shown, has yet to come. */
  isConnecting: true,
};

let following = new AbortController();
/** @type {Resources} */
let followed = [];

/** Follows these resources in place of the earlier ones. @param {Resources} resources */
export function follow(resources) {
  followed = resources;
  connection.freshAt = undefined;
  refreshNow();
}

export function refreshNow() {
  following.abort();
  following = new AbortController();
  connection.isConnecting = true;
  // A hidden tab costs the server nothing, and holds none of the browser's six connections to it.
  if (!document.hidden) void loop(followed, following.signal);
}

document.addEventListener("visibilitychange", refreshNow);

/** @param {Resources} resources @param {AbortSignal} signal */
async function loop(resources, signal) {
  /** @type {number | undefined} */
  let index;
  let refreshedAt = 0;
  while (!signal.aborted) {
    let pause = 0;
    /** @type {ApiError | undefined} */
    let failure;
    try {
      const changes = await nextChange(index, signal);
      if (changes.Index !== index || performance.now() - refreshedAt >= MAX_AGE_MS) {
        refreshedAt = performance.now();
        await refreshAll(resources, signal);
        pause = Math.min(MAX_AGE_MS, Math.max(MIN_PAUSE_MS, (performance.now() - refreshedAt) * PAUSE_PER_FETCH_TIME));
      }
      index = changes.Index;
      if (changes.Outage) failure = new ApiError(503, changes.Outage);
    } catch (error) {
      failure = ApiError.from(error);
      index = undefined;
      pause = RETRY_MS;
    }
    if (signal.aborted) return;
    connection.isConnecting = false;
    connection.failure = failure;
    if (!failure) connection.freshAt = now();
    redraw();
    if (needsToken()) return;
    await new Promise((resolve) => setTimeout(resolve, pause));
  }
}

export const needsToken = () => connection.failure?.status === 403;

export const isStale = () => connection.failure !== undefined && !needsToken();

/** @param {number | undefined} index Without one, the reply comes at once. @param {AbortSignal} signal */
async function nextChange(index, signal) {
  /** @type {import("./api.js").Query} */
  const query = index === undefined ? {} : { index: String(index), wait: "10s" };
  const changes = /** @type {Api.Changes} */ (await get("changes", query, signal));
  setClock(changes.Now);
  connection.mode = changes.Mode;
  return changes;
}

/** @param {Resources} resources @param {AbortSignal} signal */
async function refreshAll(resources, signal) {
  await Promise.all(resources.map((resource) => resource.refresh(signal)));
  const failed = resources.find((resource) => resource.error?.isTransient);
  if (failed) throw failed.error;
}
