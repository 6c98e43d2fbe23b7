// Who did what, and the rolls that have ended.

import { api } from "./api.js";
import { h } from "./dom.js";
import { isOpen, rollList } from "./drains.js";
import { heading, loaded, more, note, section } from "./parts.js";
import { historyTable } from "./records.js";

const MAX_ENTRIES = 200;
const MAX_ROLLS = 5;

/** @returns {import("./parts.js").View} */
export function historyView() {
  const history = api.history({ limit: String(MAX_ENTRIES) });
  const rolls = api.rolls();

  function render() {
    const ended = rolls.value?.filter((roll) => !isOpen(roll)) ?? [];
    const isFull = history.value?.Entries.length === MAX_ENTRIES;
    return [
      heading("", "History"),
      ended.length > 0 && section("Rolls that have ended", rollList(ended.slice(0, MAX_ROLLS)), more(ended.length - MAX_ROLLS, "older")),
      section("Who did what",
        loaded(history, historyTable),
        isFull && note("For older entries, run ", h("code", {}, "unmoor history --limit 1000"), ".")),
    ];
  }

  return { resources: [history, rolls], title: () => "History", render };
}
