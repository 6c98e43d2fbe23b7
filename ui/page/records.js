// What has happened: the history, and the output of hooks.

import { h } from "./dom.js";
import { nodeLink, related } from "./links.js";
import { loaded, note, prose, section, table } from "./parts.js";
import { badge } from "./states.js";
import { withoutTerminalCodes } from "./text.js";
import { clock } from "./time.js";

const MAX_LINKED_NODES = 3;

/** Newest first. @param {Api.History} history */
export function historyTable({ Entries }) {
  if (Entries.length === 0) return note("Nothing has been recorded.");
  return table(["When", "What", "About", "Who", "Why"], Entries.toReversed().map((entry) => {
    const nodes = entry.NodeIDs.slice(0, MAX_LINKED_NODES).map((ID, at) => ({ Node: { ID, Name: entry.NodeNames[at] ?? ID } }));
    const about = related(...nodes, { FleetDrain: entry.FleetDrain ?? undefined });
    const what = h(entry.IsNotable ? "strong" : "span", {}, prose(entry.Text));
    return { key: entry.Sequence, cells: [clock(entry.At), what, about, entry.By, entry.Reason] };
  }));
}

/** @param {import("./api.js").Resource<Api.History>} history */
export const historySection = (history) => section("History", loaded(history, historyTable));

/** Failures come first, and open. @param {Api.HookRun[]} runs */
export function hooksSection(runs) {
  const keyOf = (/** @type {Api.HookRun} */ run) => `${run.NodeID} ${run.Purpose}`;
  const distinct = [...new Map(runs.map((run) => [keyOf(run), run])).values()];
  distinct.sort((a, b) => Number(!a.Failure) - Number(!b.Failure));
  return distinct.length > 0 && section("Hooks", distinct.map((run) =>
    h("details", { key: keyOf(run), open: Boolean(run.Failure) },
      h("summary", {},
        badge(run.Failure ? "failed" : "succeeded"),
        h("span", {}, " ", h("strong", {}, run.Hook), ` as the ${run.Purpose} for `, h("bdi", {}, run.NodeName), " "),
        h("span", { class: "age" }, clock(run.EndedAt))),
      h("p", {}, nodeLink({ ID: run.NodeID, Name: run.NodeName }), run.Failure && [": ", run.Failure]),
      h("pre", {}, withoutTerminalCodes(run.Output) || "(no output)"))));
}
