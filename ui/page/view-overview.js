// The first screen: is anything wrong?

import { api } from "./api.js";
import { h } from "./dom.js";
import { drainTable, isOpen, rollList } from "./drains.js";
import { connection, isStale } from "./live.js";
import { heading, loaded, note, section, verdict, withinSight } from "./parts.js";
import { findingList } from "./reasons.js";
import { badge } from "./states.js";
import { count, number } from "./text.js";

/** @param {Api.Finding} finding */
const isUrgent = ({ Severity }) => Severity === "critical" || Severity === "stuck";

/** Whether it only says that a listed roll or drain goes on. @param {Api.Finding} finding @param {Api.FleetDrain[]} rolls @param {Api.NodeDrain[]} drains */
function isListedAnyway({ Severity, Code, FleetDrain, Node }, rolls, drains) {
  if (Severity !== "busy") return false;
  if (Code === "fleet") return rolls.some((roll) => roll.ID === FleetDrain);
  return Code === "drain" && drains.some((drain) => drain.ID === Node?.ID);
}

/** @param {Api.Status} status */
const nodeCount = (status) => Object.values(status.Nodes).reduce((sum, nodes) => sum + nodes, 0);

/** @param {Api.Status} status @returns {{ tone: "good" | "busy" | "warn" | "bad", text: string }} */
function judge(status) {
  const { Troubles, MoreTroubles } = status;
  const tally = (/** @type {string} */ severity) => Troubles.filter((it) => it.Severity === severity).length;
  // The list is cut at its mild end, so only the last severity may have more.
  const orMore = (/** @type {string} */ severity) => (MoreTroubles > 0 && Troubles.at(-1)?.Severity === severity ? "+" : "");
  const urgent = ["critical", "stuck"].filter(tally).map((severity) => `${tally(severity)}${orMore(severity)} ${severity}`);
  if (urgent.length > 0) return { tone: tally("critical") ? "bad" : "warn", text: urgent.join(", ") };
  if (tally("warning")) return { tone: "warn", text: `Nothing is stuck; ${count(tally("warning"), "warning")}` };
  if (Troubles.length > 0 || status.Drains.length > 0) return { tone: "busy", text: "Nothing is stuck; work is under way" };
  if (nodeCount(status) === 0) return { tone: "busy", text: "No nodes yet" };
  return { tone: "good", text: "All is well" };
}

/** @param {Api.Status} status */
function summary(status) {
  const { tone, text } = judge(status);
  const states = Object.entries(status.Nodes).filter(([, nodes]) => nodes > 0);
  return verdict(tone,
    h("h1", { "aria-live": "polite" }, isStale() && h("span", { class: "muted" }, "Last known: "), text),
    h("p", { class: "tally" },
      h("span", {}, h("a", { href: "#/fleet" }, count(nodeCount(status), "node")), `, ${count(status.Jobs, "job")}${withinSight()}`),
      states.map(([state, nodes]) => badge(state, number(nodes)))));
}

function firstSteps() {
  const advice = connection.mode === "standalone"
    ? ["Start one with ", h("code", {}, "unmoor agent --data-dir DIR"), ", and it appears here."]
    : "Nodes appear here once the scheduler has reported them.";
  return section("Nodes", note("No node has joined. ", advice));
}

/** @returns {import("./parts.js").View} */
export function overview() {
  const status = api.status();
  const rolls = api.rolls();

  function render() {
    if (!status.value) {
      const isRefused = status.error?.status === 403;
      const way = isRefused && note("You can still ", h("a", { href: "#/find" }, "find a job or a volume"), " that it may read.");
      return [heading("", "Overview"), section("Status", loaded(status, () => null), way)];
    }
    const { Troubles, MoreTroubles, Drains } = status.value;
    const urgent = Troubles.filter(isUrgent);
    const open = rolls.value?.filter(isOpen) ?? [];
    const mild = Troubles.filter((finding) => !isUrgent(finding) && !isListedAnyway(finding, open, Drains));
    const rest = MoreTroubles > 0 && note(`${number(MoreTroubles)} more. To list them, run `, h("code", {}, "unmoor status --all"), ".");
    return [
      summary(status.value),
      urgent.length > 0 && section("Needs attention", findingList(urgent), mild.length === 0 && rest),
      (open.length > 0 || rolls.error) && section("Rolls under way", loaded(rolls, () => rollList(open))),
      Drains.length > 0 && section("Drains under way", drainTable(Drains)),
      (mild.length > 0 || (rest && urgent.length === 0)) && section("Also of note", findingList(mild), rest),
      nodeCount(status.value) === 0 && firstSteps(),
    ];
  }

  return { resources: [status, rolls], title: () => (status.value ? judge(status.value).text : "Overview"), render };
}
