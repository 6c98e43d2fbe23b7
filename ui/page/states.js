// How each state looks. Each has a mark and a word besides its colour.

import { h } from "./dom.js";

/** @typedef {"good" | "busy" | "warn" | "bad" | "idle"} Tone */
/** @typedef {{ tone: Tone, mark: string, label?: string }} Look */

/** The states of a node, in the order of the legend. @type {Record<string, Look>} */
const NODE_LOOKS = {
  ready: { tone: "good", mark: "•" },
  queued: { tone: "idle", mark: "…" },
  draining: { tone: "busy", mark: "↓" },
  drained: { tone: "idle", mark: "○" },
  "in-step": { tone: "busy", mark: "↻", label: "in step" },
  returning: { tone: "busy", mark: "↑" },
  soaking: { tone: "busy", mark: "≈" },
  initializing: { tone: "idle", mark: "+" },
  ineligible: { tone: "idle", mark: "–" },
  disconnected: { tone: "warn", mark: "?" },
  failed: { tone: "bad", mark: "!" },
  down: { tone: "bad", mark: "×" },
  fenced: { tone: "idle", mark: "■" },
};

/** @type {Map<string, Look>} */
const LOOKS = new Map(Object.entries({
  ...NODE_LOOKS,
  "in-service": { tone: "good", mark: "•", label: "in service" },
  // Findings
  critical: { tone: "bad", mark: "×" },
  stuck: { tone: "warn", mark: "!" },
  warning: { tone: "warn", mark: "△" },
  busy: { tone: "busy", mark: "…" },
  // Rolls and hooks
  running: { tone: "busy", mark: "▸" },
  paused: { tone: "warn", mark: "II" },
  complete: { tone: "good", mark: "✓" },
  canceled: { tone: "idle", mark: "–", label: "cancelled" },
  succeeded: { tone: "good", mark: "✓" },
  // Allocations
  starting: { tone: "busy", mark: "↑" },
  healthy: { tone: "good", mark: "✓" },
  unhealthy: { tone: "bad", mark: "!" },
  stopping: { tone: "busy", mark: "↓" },
  unknown: { tone: "warn", mark: "?" },
  lost: { tone: "bad", mark: "×" },
  unplaced: { tone: "warn", mark: "!" },
  // Groups
  "at-floor": { tone: "warn", mark: "=", label: "at floor" },
  "below-floor": { tone: "bad", mark: "!", label: "below floor" },
  "above-floor": { tone: "busy", mark: "↑", label: "above floor" },
  // Forecasts
  moved: { tone: "good", mark: "→", label: "moves" },
  stopped: { tone: "idle", mark: "–", label: "stops" },
  killed: { tone: "bad", mark: "×" },
  outage: { tone: "bad", mark: "!" },
}));

export const NODE_STATES = Object.keys(NODE_LOOKS);

/** A state that this page does not know is shown by its name. @param {string} state @returns {Required<Look>} */
export const lookOf = (state) => ({ tone: "idle", mark: "–", label: state, ...LOOKS.get(state) });

/** @param {string} state @param {string} [prefix] Such as a count. */
export function badge(state, prefix) {
  const { tone, mark, label } = lookOf(state);
  return h("span", { class: `badge ${tone}` }, h("span", { "aria-hidden": "true" }, mark), prefix && `${prefix} `, label);
}
