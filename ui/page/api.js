// Reads the server's routes.

import { currentToken } from "./token.js";

const TIMEOUT_MS = 15_000;
const MAX_ERROR_LENGTH = 1000;

/** @typedef {Record<string, string> | URLSearchParams} Query */

export class ApiError extends Error {
  /** @param {number} status 0 if no usable reply came. @param {string} message */
  constructor(status, message) {
    super(message);
    this.status = status;
  }

  /** Whether the same request may succeed later, with no change to the cluster. */
  get isTransient() {
    return this.status === 0 || this.status === 408 || this.status === 429 || this.status >= 500;
  }

  /** @param {unknown} error */
  static from(error) {
    if (error instanceof ApiError) return error;
    if (error instanceof SyntaxError) return new ApiError(0, "The reply is not JSON");
    const isTimeout = error instanceof DOMException && error.name === "TimeoutError";
    return new ApiError(0, isTimeout ? "The server does not answer" : "The server cannot be reached");
  }
}

/**
 * @param {string} path Under v1/unmoor. The address is relative, so that a host can serve the page under a prefix.
 * @param {Query} query @param {AbortSignal} signal
 * @returns {Promise<unknown>}
 */
export async function get(path, query, signal, timeoutMs = TIMEOUT_MS) {
  const token = currentToken();
  const response = await fetch(`v1/unmoor/${path}?${new URLSearchParams(query)}`, {
    headers: token ? { "X-Nomad-Token": token } : {},
    cache: "no-store",
    // A redirect would take the token along.
    redirect: "error",
    signal: AbortSignal.any([signal, AbortSignal.timeout(timeoutMs)]),
  });
  if (response.ok) return response.json();
  // A proxy's error page is of no use as text.
  const isPage = response.headers.get("Content-Type")?.includes("html");
  const text = isPage ? "" : (await response.text()).trim().slice(0, MAX_ERROR_LENGTH);
  throw new ApiError(response.status, text || `The server answered with status ${response.status}`);
}

/** The latest reply of one route. @template T */
export class Resource {
  /** @type {T | undefined} */
  value;
  /** @type {ApiError | undefined} */
  error;

  /** @param {string} path @param {Query} [query] */
  constructor(path, query = {}, timeoutMs = TIMEOUT_MS) {
    this.path = path;
    this.query = query;
    this.timeoutMs = timeoutMs;
  }

  /** The value outlasts a transient error, but not a refusal. @param {AbortSignal} signal */
  async refresh(signal) {
    try {
      this.value = /** @type {T} */ (await get(this.path, this.query, signal, this.timeoutMs));
      this.error = undefined;
    } catch (error) {
      if (signal.aborted) return;
      this.error = ApiError.from(error);
      if (!this.error.isTransient) this.value = undefined;
    }
  }
}

const FORECAST_TIMEOUT_MS = 120_000;

export const api = {
  /** @type {() => Resource<Api.Status>} */
  status: () => new Resource("status"),
  /** @type {(by: string) => Resource<Api.Nodes>} */
  nodes: (by) => new Resource("nodes", { by }),
  /** @type {(node: string) => Resource<Api.NodeDrain[]>} */
  drain: (node) => new Resource("drain", { node }),
  /** @type {() => Resource<Api.FleetDrain[]>} */
  rolls: () => new Resource("fleet"),
  /** @type {(id: string) => Resource<Api.FleetDrain>} */
  roll: (id) => new Resource(`fleet/${encodeURIComponent(id)}`),
  /** @type {(query: Query) => Resource<Api.Work>} */
  work: (query) => new Resource("work", query),
  /** @type {(kind: string, id: string, query?: Query) => Resource<Api.Explanation>} */
  explain: (kind, id, query) => new Resource(`explain/${kind}/${encodeURIComponent(id)}`, query),
  /** @type {(query: Query) => Resource<Api.History>} */
  history: (query) => new Resource("history", query),
  /** @type {(query: Query) => Resource<Api.Forecast>} */
  forecast: (query) => new Resource("drain/forecast", query, FORECAST_TIMEOUT_MS),
};
