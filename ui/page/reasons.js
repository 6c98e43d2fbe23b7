// Findings, and the chains of causes behind a wait.

import { command } from "./command.js";
import { h } from "./dom.js";
import { related } from "./links.js";
import { labelled, loaded, note, prose, section } from "./parts.js";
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

/** A finding's text ends with its cause, which gets a line of its own here. @param {Api.Finding} finding */
function splitCause({ Text, Cause }) {
  const ending = Cause && `${Cause.Name}: ${Cause.Reason}`;
  if (!Cause || !ending || ending === Text) return { headline: Text, cause: null };
  if (!Text.endsWith(ending)) return { headline: Text, cause: Text.includes(Cause.Reason) ? null : Cause };
  const lead = Text.slice(0, -ending.length);
  const isClause = /[;:,] $/.test(lead);
  return { headline: isClause ? lead.slice(0, -2) : lead + Cause.Name, cause: Cause };
}

/** @param {Api.Finding[]} findings */
export function findingList(findings) {
  return h("ul", { class: "items" }, findings.map((finding) => {
    const { headline, cause } = splitCause(finding);
    const key = [finding.Code, finding.Node?.ID, finding.Job?.ID, finding.Volume?.ID, finding.FleetDrain].join();
    return h("li", { key, class: `finding ${lookOf(finding.Severity).tone}` },
      badge(finding.Severity),
      h("div", { class: "body" },
        h("p", { class: "headline" }, prose(headline)),
        related(finding, finding.Cause),
        labelled("lines", [["Cause", cause && sentence(cause)], ...nextSteps(finding, finding.Cause?.Next)])),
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
  return section("Waiting for", loaded(explanation, ({ Waits }) => (Waits.length ? chain(Waits) : note("Nothing is waiting."))));
}
