// Groups against their floors, allocations, and the timeline of moves.

import { h } from "./dom.js";
import { jobLink, nodeLink, qualified } from "./links.js";
import { bar, loaded, more, note, percent, section, table, withinSight } from "./parts.js";
import { badge, lookOf } from "./states.js";
import { number } from "./text.js";
import { age, clock, duration, now } from "./time.js";

/** @param {import("./api.js").Resource<Api.Work>} work @param {string} allocsTitle */
export function workSections(work, allocsTitle, expectsAllocs = true) {
  if (!work.value) return section(allocsTitle, loaded(work, () => null));
  const { Groups, Allocs, MoreAllocs, Moves, MoreMoves } = work.value;
  return [
    Groups.length > 0 && section("Healthy against the floor", groupTable(Groups)),
    Allocs.length > 0
      ? section(allocsTitle, allocTable(Allocs), more(MoreAllocs, "more"))
      : expectsAllocs && section(allocsTitle, note(`No allocations${withinSight()}.`)),
    Moves.length > 0 && section("Moves", more(MoreMoves, "other moves"), timeline(Moves)),
  ];
}

/** @param {Api.Group} group */
function standing({ Healthy, Floor, Count }) {
  if (Healthy >= Count) return "healthy";
  if (Healthy === 0) return "outage";
  if (Healthy < Floor) return "below-floor";
  return Healthy === Floor ? "at-floor" : "above-floor";
}

/** @param {Api.Group[]} groups */
function groupTable(groups) {
  return table(["Group", "State", "Healthy", "Floor", "Margin"], groups.map((group) => {
    const name = `${qualified(group.Job)}.${group.Group}`;
    const state = standing(group);
    const floor = h("span", { class: "tick", style: { left: percent(group.Floor, group.Count) } });
    const meter = bar(group.Count, [[lookOf(state).tone, group.Healthy]], floor);
    const healthy = `${number(group.Healthy)} of ${number(group.Count)}`;
    return { key: name, cells: [jobLink(group.Job, name), badge(state), healthy, number(group.Floor), meter] };
  }));
}

/** @param {Api.Alloc[]} allocs */
function allocTable(allocs) {
  return table(["Allocation", "Status", "Node", "For"], allocs.map((alloc) => ({
    key: alloc.ID,
    cells: [jobLink(alloc.Job, alloc.Name), badge(alloc.Status), nodeLink(alloc.Node), age(alloc.Since)],
  })));
}

/** A move lasts until its replacement runs and the old allocation has stopped. @param {Api.Move} move */
function spanOf(move) {
  const start = Date.parse(move.StartedAt);
  const times = [move.StoppedAt, move.RunningAt].flatMap((time) => (time ? [Date.parse(time)] : []));
  const isOpen = !move.RunningAt && ["unplaced", "starting"].includes(move.Status);
  return { move, start, end: Math.max(start, ...times, isOpen ? now() : start), isOpen };
}

/** @param {Api.Move[]} moves */
function timeline(moves) {
  const spans = moves.map(spanOf);
  const first = Math.min(...spans.map((span) => span.start));
  const last = Math.max(...spans.map((span) => span.end));
  const rows = spans.map(({ move, start, end, isOpen }) => {
    const style = { "--from": percent(start - first, last - first), width: percent(end - start, last - first) };
    const span = h("span", { class: `span ${lookOf(move.Status).tone}`, style });
    const took = end - start < 10_000 ? `${((end - start) / 1000).toFixed(1)}s` : duration(end - start);
    return {
      key: `${move.Name} ${move.StartedAt}`,
      cells: [
        jobLink(move.Job, move.Name),
        [nodeLink(move.From), " → ", move.To ? nodeLink(move.To) : "no node"],
        badge(move.Status),
        clock(move.StartedAt),
        isOpen ? `${took} so far` : took,
        h("span", { class: "track", "aria-hidden": "true" }, span),
      ],
    };
  });
  return table(["Allocation", "Route", "Replacement", "Began", "Took", `Over ${duration(Math.max(1000, last - first))}`], rows);
}
