// Drains and rolls, as the rows of a list.

import { h } from "./dom.js";
import { address, link } from "./links.js";
import { bar, prose, table } from "./parts.js";
import { sentence } from "./reasons.js";
import { badge } from "./states.js";
import { count, number, shortId } from "./text.js";
import { clock, moment } from "./time.js";

/** @param {Api.NodeDrain} drain */
export function whatIsLeft({ Allocs, Claims }) {
  const left = [Allocs > 0 && count(Allocs, "allocation"), Claims > 0 && count(Claims, "claim")];
  return left.filter(Boolean).join(", ") || "nothing";
}

/** @param {Api.NodeDrain} drain */
export function deadlineOf({ State, Deadline }) {
  if (State !== "draining") return null;
  return Deadline ? moment(Deadline) : "none";
}

/** @param {Api.NodeDrain[]} drains */
export function drainTable(drains) {
  return table(["Node", "State", "Left", "Deadline", "Waits for"], drains.map((drain) => ({
    key: drain.ID,
    cells: [
      link(address("drain", drain.ID), drain.Name),
      badge(drain.State),
      whatIsLeft(drain),
      deadlineOf(drain),
      drain.Reason && sentence(drain.Reason),
    ],
  })));
}

/** @param {Api.FleetDrain} roll */
export function rollProgress({ Nodes, Done, Out, Waiting, Status }) {
  const failed = Out.filter((node) => node.State === "failed").length;
  const rest = [
    Out.length > failed && `${number(Out.length - failed)} out`,
    failed > 0 && `${number(failed)} failed`,
    Waiting > 0 && `${number(Waiting)} ${Status === "canceled" ? "not begun" : "to go"}`,
  ];
  return h("div", { class: "progress" },
    bar(Nodes, [["good", Done], ["busy", Out.length - failed], ["bad", failed]]),
    h("span", {}, [`${number(Done)} of ${count(Nodes, "node")} done`, ...rest].filter(Boolean).join(" · ")));
}

/** @param {Api.FleetDrain[]} rolls */
export function rollList(rolls) {
  return h("ul", { class: "items" }, rolls.map((roll) => {
    const next = roll.Reason?.Next;
    return h("li", { key: roll.ID },
      h("div", { class: "split" },
        h("p", {}, badge(roll.Status), " ", link(address("roll", roll.ID), `Roll ${shortId(roll.ID)}`), " ",
          h("bdi", { class: "muted" }, roll.Title)),
        h("span", { class: "age" }, "began ", clock(roll.StartedAt))),
      rollProgress(roll),
      roll.PauseReason && h("p", { class: "muted" }, prose(roll.PauseReason)),
      roll.Reason && h("p", { class: "muted" }, sentence(roll.Reason)),
      next && h("p", { class: "muted" }, "Next: ", next.What, " at ", moment(next.At)));
  }));
}

/** @param {Api.FleetDrain} roll */
export const isOpen = (roll) => roll.Status === "running" || roll.Status === "paused";

/** @param {string[]} budgets */
export function overriddenBudgets(budgets) {
  return budgets.length > 0 && h("ul", {}, budgets.map((text) => h("li", {}, prose(text))));
}
