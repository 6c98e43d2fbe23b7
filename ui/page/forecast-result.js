// What a dry run has found.

import { command } from "./command.js";
import { h } from "./dom.js";
import { drainCommand } from "./drain-command.js";
import { jobLink } from "./links.js";
import { more, note, prose, section, table, verdict } from "./parts.js";
import { badge } from "./states.js";
import { count, number } from "./text.js";
import { clock, roughly } from "./time.js";

const MAX_ROWS = 200;

/** @param {Api.ForecastMove} move */
const isHarmful = (move) => move.Outcome === "killed" || move.Outcome === "stuck" || move.IsOutage;

/** @param {Api.Forecast} forecast */
function summary({ Moves, Nodes, Takes, Waves, Windows, IsCutShort }) {
  const tally = (/** @type {string} */ outcome) => Moves.filter((move) => move.Outcome === outcome).length;
  const outages = Moves.filter((move) => move.IsOutage).length;
  const harms = [
    tally("stuck") > 0 && `${count(tally("stuck"), "allocation")} would be stuck`,
    tally("killed") > 0 && `${count(tally("killed"), "allocation")} would be killed`,
    outages > 0 && `${count(outages, "allocation")} would leave with an outage`,
  ].filter(Boolean);
  const figures = [
    count(Nodes.length, "node"),
    tally("moved") > 0 && `${count(tally("moved"), "move")} in ${count(Waves, "wave")}`,
    Windows > 0 && count(Windows, "window"),
    Takes && `takes ${roughly(Takes)}`,
  ].filter(Boolean);
  const say = (/** @type {string} */ text) => [h("h2", {}, text), h("p", { class: "tally" }, figures.join(" · "))];
  if (harms.length > 0) return verdict("bad", say(harms.join("; ") + (IsCutShort ? ", in its beginning alone" : "")));
  if (IsCutShort) return verdict("warn", say("Too large to forecast; this is only its beginning"));
  if (!Takes) return verdict("warn", say("The drain would not end"));
  return verdict("good", say("The drain would keep every budget"));
}

/** Harm comes first. @param {Api.ForecastMove[]} moves */
function moveTable(moves) {
  if (moves.length === 0) return note("Nothing has to move.");
  const shown = [...moves.filter(isHarmful), ...moves.filter((move) => !isHarmful(move))].slice(0, MAX_ROWS);
  const rows = shown.map((move, key) => ({
    key,
    cells: [
      jobLink({ Namespace: move.Namespace, ID: move.Job }, move.Name),
      [badge(move.Outcome), move.IsOutage && [" ", badge("outage")]],
      [h("bdi", {}, move.From), move.To && [" → ", h("bdi", {}, move.To)]],
      move.Wave,
      move.Outcome !== "stuck" && roughly(move.After),
      move.Reason && prose(move.Reason),
    ],
  }));
  return [table(["Allocation", "Outcome", "Route", "Wave", "After", "Why"], rows), more(moves.length - MAX_ROWS, "more")];
}

/** @param {Api.Forecast} forecast */
function startTable({ Starts, StepTime }) {
  const rows = Starts.slice(0, MAX_ROWS).map((start, key) => ({
    key,
    cells: [h("bdi", {}, start.Node), clock(start.At), start.Domain, start.Window && number(start.Window)],
  }));
  return [
    table(["Node", "Begins", "Domain", "Window"], rows),
    more(Starts.length - MAX_ROWS, "more"),
    StepTime !== "0s" && note(`Each step is taken to need ${StepTime}.`),
  ];
}

/** @param {Api.Forecast} forecast @param {URLSearchParams} query */
export function forecastResult(forecast, query) {
  const isRoll = ["max_nodes", "by", "hook", "window"].some((name) => query.has(name));
  return [
    summary(forecast),
    section("Command", h("div", { class: "padded" }, command(drainCommand(query)))),
    section("Allocations", moveTable(forecast.Moves)),
    isRoll && forecast.Starts.length > 0 && section("Order of the nodes", startTable(forecast)),
  ];
}
