// A fleet drain.

import { api } from "./api.js";
import { command } from "./command.js";
import { h } from "./dom.js";
import { drainTable, overriddenBudgets, rollProgress } from "./drains.js";
import { heading, labelled, loaded, more, notFound, prose, section } from "./parts.js";
import { chain } from "./reasons.js";
import { historySection, hooksSection } from "./records.js";
import { badge } from "./states.js";
import { count, shortId } from "./text.js";
import { moment } from "./time.js";
import { workSections } from "./work.js";

const MAX_NODES_OUT = 200;

/** @param {Api.FleetDrain} roll */
function progress(roll) {
  return [
    rollProgress(roll),
    labelled("facts", [
      ["Began", moment(roll.StartedAt)],
      ["At once", count(roll.MaxNodes, "node")],
      ["Domain", roll.Domain],
      ["Hook", roll.Hook],
      ["Rule", roll.Rule],
      ["Budgets overridden", overriddenBudgets(roll.OverriddenBudgets)],
    ]),
  ];
}

/** @param {Api.FleetDrain} roll */
function halt(roll) {
  if (roll.Status !== "paused" && !roll.HoldsRule) return null;
  const why = roll.PauseReason ?? "It was cancelled, and its rule starts no other roll until it is resumed.";
  return section("Needs attention", h("div", { class: "finding warn padded" },
    h("div", { class: "body" },
      h("p", { class: "headline" }, prose(why)),
      labelled("lines", [["Fix", command(`unmoor fleet resume ${shortId(roll.ID)}`)]]))));
}

/** @param {string} id @returns {import("./parts.js").View} */
export function rollView(id) {
  const resource = api.roll(id);
  const work = api.work({ fleet: id });
  const history = api.history({ fleet: id });

  function render() {
    if (resource.error?.status === 404) {
      // The history outlasts the roll's own record.
      return [notFound("Roll", shortId(id), resource.error.message), Boolean(history.value?.Entries.length) && historySection(history)];
    }
    const roll = resource.value;
    const out = roll?.Out ?? [];
    return [
      heading("Roll", shortId(id), roll && badge(roll.Status)),
      roll && h("p", { class: "summary" }, roll.Title),
      roll && halt(roll),
      section("Progress", loaded(resource, progress)),
      roll?.Reason && section("Waiting for", chain([roll.Reason])),
      out.length > 0 && section("Nodes that are out", drainTable(out.slice(0, MAX_NODES_OUT)), more(out.length - MAX_NODES_OUT, "more")),
      hooksSection([...(roll?.FailedHooks ?? []), ...(history.value?.HookRuns ?? [])]),
      workSections(work, "Still on draining nodes", out.some((node) => node.State === "draining")),
      historySection(history),
    ];
  }

  return { resources: [resource, work, history], title: () => `Roll ${shortId(id)}`, render };
}
