// A job, and a volume.

import { api } from "./api.js";
import { h } from "./dom.js";
import { qualified } from "./links.js";
import { heading, notFound, prose, section, table } from "./parts.js";
import { waitsSection } from "./reasons.js";
import { historySection } from "./records.js";
import { clock } from "./time.js";
import { workSections } from "./work.js";

/** @param {Api.VolumeEvent[]} events */
function eventsSection(events) {
  const rows = events.map((event, key) => ({ key, cells: [clock(event.Timestamp), prose(event.Message), event.By, event.Reason] }));
  return rows.length > 0 && section("History", table(["When", "What", "Who", "Why"], rows.reverse()));
}

/** @param {"job" | "volume"} kind @param {string} namespace @param {string} id @returns {import("./parts.js").View} */
export function namespacedView(kind, namespace, id) {
  const query = { [kind]: id, namespace };
  const explanation = api.explain(kind, id, { namespace });
  const work = api.work(query);
  const history = kind === "job" ? api.history(query) : null;
  const label = kind === "job" ? "Job" : "Volume";
  const name = qualified({ Namespace: namespace, ID: id });

  function render() {
    if (explanation.error?.status === 404) return notFound(label, name, explanation.error.message);
    return [
      heading(label, name),
      explanation.value && h("p", { class: "summary" }, prose(explanation.value.Summary)),
      waitsSection(explanation),
      workSections(work, "Allocations"),
      history ? historySection(history) : eventsSection(explanation.value?.Events ?? []),
    ];
  }

  return { resources: history ? [explanation, work, history] : [explanation, work], title: () => `${label} ${name}`, render };
}
