// A node, and the drain of one.

import { api } from "./api.js";
import { h } from "./dom.js";
import { deadlineOf, overriddenBudgets, whatIsLeft } from "./drains.js";
import { address, addressWith, rollLink } from "./links.js";
import { bar, heading, labelled, loaded, note, notFound, prose, section } from "./parts.js";
import { waitsSection } from "./reasons.js";
import { historySection, hooksSection } from "./records.js";
import { badge } from "./states.js";
import { count } from "./text.js";
import { moment } from "./time.js";
import { workSections } from "./work.js";

/** @param {Api.NodeDrain} node */
function profile(node) {
  const meta = Object.entries(node.Meta).map(([key, value]) => h("code", { key }, `${key}=${value}`));
  return labelled("facts", [
    ["ID", h("code", {}, node.ID)],
    ["Datacenter", node.Datacenter],
    ["Class", node.Class],
    ["Roll", node.FleetDrain && rollLink(node.FleetDrain)],
    ["Meta", meta.length > 0 && h("span", { class: "chips" }, meta)],
  ]);
}

/** @param {Api.NodeDrain} node @param {Api.Work | undefined} work */
function progress(node, work) {
  if (node.State === "in-service") return note("This node is not being drained.");
  const began = Date.parse(node.StartedAt ?? "");
  const moved = work?.Moves.filter((move) => move.From.ID === node.ID && move.StoppedAt && Date.parse(move.StartedAt) >= began).length ?? 0;
  const isSafe = node.State === "drained" && node.Claims === 0 && node.Unconfirmed === 0;
  return [
    node.State === "draining" && work && h("div", { class: "progress" },
      bar(moved + node.Allocs, [["good", moved]]),
      h("span", {}, `${moved}${work.MoreMoves > 0 ? "+" : ""} moved · ${node.Allocs} to go`)),
    labelled("facts", [
      ["Left", whatIsLeft(node)],
      ["Began", node.StartedAt && moment(node.StartedAt)],
      ["Deadline", deadlineOf(node)],
      ["Roll", node.FleetDrain && rollLink(node.FleetDrain)],
      ["Power off", isSafe ? "Safe" : "Not safe"],
      ["Unconfirmed", node.Unconfirmed > 0 && `${count(node.Unconfirmed, "allocation")} may still run, if the node is only cut off`],
      ["Budgets overridden", overriddenBudgets(node.OverriddenBudgets)],
    ]),
  ];
}

/** @param {"Node" | "Drain of"} kind @param {string} id @returns {import("./parts.js").View} */
function nodeScreen(kind, id) {
  const drain = api.drain(id);
  const explanation = api.explain("node", id);
  const work = api.work({ node: id });
  const history = api.history({ node: id });
  const name = () => explanation.value?.Name ?? id;

  /** @param {Api.NodeDrain} node */
  function action(node) {
    if (kind === "Drain of") return h("a", { class: "button", href: address("node", node.ID) }, "Show the node");
    if (node.State !== "in-service") return h("a", { class: "button", href: address("drain", node.ID) }, "Show the drain");
    return h("a", { class: "button", href: addressWith("forecast", { node: node.ID }) }, "Forecast a drain");
  }

  function render() {
    if (explanation.error?.status === 404) return notFound("Node", id, explanation.error.message);
    const node = drain.value?.[0];
    const isOut = node && node.State !== "in-service";
    return [
      heading(kind, name(), isOut && badge(node.State), node && action(node)),
      explanation.value && h("p", { class: "summary" }, prose(explanation.value.Summary)),
      section(kind === "Node" ? "Profile" : "Progress", loaded(drain, () => {
        if (!node) return note("The server has no details of this node.");
        return kind === "Node" ? profile(node) : progress(node, work.value);
      })),
      waitsSection(explanation),
      workSections(work, kind === "Node" || !isOut ? "Allocations" : "Still on the node"),
      hooksSection(history.value?.HookRuns ?? []),
      historySection(history),
    ];
  }

  return { resources: [drain, explanation, work, history], title: () => `${kind} ${name()}`, render };
}

/** @param {string} id */
export const nodeView = (id) => nodeScreen("Node", id);

/** @param {string} id */
export const drainView = (id) => nodeScreen("Drain of", id);
