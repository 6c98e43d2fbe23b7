// Findings, and the chains of causes behind a wait.

import { command } from "./command.js";
import { h } from "./dom.js";
import { related } from "./links.js";
import { labelled, loaded, note, prose, section, withinSight } from "./parts.js";
import { badge, lookOf } from "./states.js";
import { age, moment } from "./time.js";

/** @typedef {import("./dom.js").Child} Child */

/** @param {Api.Advice} advice @param {Api.Reason["Next"] | undefined} next @returns {[string, Child][]} */
function nextSteps({ Fix, See }, next) {
  return [
    ["Next", next && [next.What, " at ", moment(next.At)]],
    ["Fix", Fix && command(Fix)],
    ["See", See && command(See)],
  ];
}

/** @param {Api.Reason} reason */
export const sentence = (reason) => [h("bdi", { class: "subject" }, reason.Name), ": ", prose(reason.Reason)];

/**
 * A finding's text is one sentence that ends with its cause. Here the cause gets a line of its own.
 * @param {Api.Finding} finding @returns {{ headline: string, cause: Child }}
 */
function splitCause({ Text, Cause }) {
  const ending = Cause ? `${Cause.Name}: ${Cause.Reason}` : "";
  if (!Cause || !Text.endsWith(ending)) {
    const [headline = "", ...rest] = Text.split(": ");
    return { headline, cause: rest.length > 0 ? prose(rest.join(": ")) : Cause && sentence(Cause) };
  }
  const lead = Text.slice(0, -ending.length);
  if (/[;:,] $/.test(lead)) return { headline: lead.slice(0, -2), cause: sentence(Cause) };
  return { headline: lead + Cause.Name, cause: prose(Cause.Reason) };
}

/** @param {Api.Finding} finding */
const causeAndAdvice = ({ Cause, Fix, See }) => Cause && JSON.stringify([Cause.ID, Cause.Name, Cause.Reason, Fix, See]);

/** One fault often makes several findings. Its cause is spelt out only for the first. @param {Api.Finding[]} findings */
export function findingList(findings) {
  const causes = findings.map(causeAndAdvice);
  return h("ul", { class: "items" }, findings.map((finding, at) => {
    const { headline, cause } = splitCause(finding);
    const first = finding.Cause ? causes.indexOf(causes[at] ?? null) : at;
    const earlier = first < at ? findings[first] : undefined;
    /** @type {[string, Child][]} */
    const lines = earlier
      ? [["Cause", h("span", { class: "muted" }, "the same as for “", splitCause(earlier).headline, "”")]]
      : [["Cause", cause], ...nextSteps(finding, finding.Cause?.Next)];
    const key = [finding.Code, finding.Node?.ID, finding.Job?.ID, finding.Volume?.ID, finding.FleetDrain].join();
    return h("li", { key, class: `finding ${lookOf(finding.Severity).tone}` },
      badge(finding.Severity),
      h("div", { class: "body" },
        h("div", { class: "lead" }, h("p", { class: "headline" }, prose(headline)), related(finding, finding.Cause)),
        labelled("lines", lines)),
      finding.Since && h("span", { class: "age" }, age(finding.Since)));
  }));
}

/** @param {Api.Reason[]} reasons @returns {Child} */
export function chain(reasons, isCause = false) {
  return h("ul", { class: isCause ? "causes" : "items" }, reasons.map((reason) =>
    h("li", { key: `${reason.Kind} ${reason.ID} ${reason.Name}` },
      h("div", { class: "split" },
        h("p", {}, isCause && h("span", { class: "muted" }, "because of "), sentence(reason)),
        h("span", { class: "age" }, age(reason.Since))),
      related(reason),
      labelled("lines", nextSteps(reason, reason.Next)),
      reason.Because.length > 0 && chain(reason.Because, true))));
}

/** @param {import("./api.js").Resource<Api.Explanation>} explanation */
export function waitsSection(explanation) {
  return section("Waiting for", loaded(explanation, ({ Waits }) => (Waits.length ? chain(Waits) : note(`Nothing${withinSight()} is waiting.`))));
}
