// Measures the page, and what it costs the server, on a large cluster. Use an optimised binary:
//   UNMOOR_BIN=../target/release/unmoor npm run bench [-- NODES [IDLE_SECONDS]]

import { execFileSync } from "node:child_process";
import { readFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { launch, sees, serveFromDisk } from "./test/support/browser.js";
import { registerMany, SyntheticNode } from "./test/support/node.js";
import { QUIET, runJob } from "./test/support/scenes.js";
import { Server } from "./test/support/server.js";

/** @typedef {import("playwright-core").Page} Page */

const NODES = Number(process.argv[2] ?? 10_000);
/** The default spans two of each page's periodic refreshes. */
const IDLE_SECONDS = Number(process.argv[3] ?? 65);
const WORKERS = 20;
const LOADS = 5;
const PAGES = 20;
const TICKS_PER_SECOND = Number(execFileSync("getconf", ["CLK_TCK"], { encoding: "utf8" }));

const server = await Server.open(`${QUIET}[store]\nkind = "memory"\n`);
const browser = await launch();

/** @param {string} what @param {string} figure */
const report = (what, figure) => console.log(`${what.padEnd(52)}${figure}`);

/** Each page has its own connections and an empty cache, as it would on another machine. @param {string} hash @param {string} selector */
async function visit(hash, selector) {
  const page = await browser.newPage({ viewport: { width: 1440, height: 900 } });
  await page.addInitScript((wanted) => {
    const look = () => requestAnimationFrame(() => (document.querySelector(wanted) ? performance.mark("shown") : look()));
    look();
  }, selector);
  if (process.env.UNMOOR_UI_FROM_DISK) await serveFromDisk(page, server.address);
  await page.goto(`${server.address}/ui${hash}`);
  const mark = await page.waitForFunction(() => performance.getEntriesByName("shown")[0]?.startTime);
  return { page, milliseconds: Number(await mark.jsonValue()) };
}

/** @param {string} what @param {string} hash @param {string} selector */
async function timeLoads(what, hash, selector) {
  const times = [];
  for (let load = 0; load < LOADS; load += 1) {
    const { page, milliseconds } = await visit(hash, selector);
    times.push(Math.round(milliseconds));
    await page.close();
  }
  times.sort((a, b) => a - b);
  report(what, `${times[Math.floor(LOADS / 2)]} ms (median of ${LOADS}; at most ${times.at(-1)} ms)`);
}

/** @param {string} what @param {Page} page @param {() => Promise<void>} act */
async function timeFrames(what, page, act) {
  const recording = await page.evaluateHandle(() => {
    const state = { isOver: false, times: /** @type {number[]} */ ([]) };
    const frame = () => {
      state.times.push(performance.now());
      if (!state.isOver) requestAnimationFrame(frame);
    };
    frame();
    return state;
  });
  await act();
  const times = await recording.evaluate((state) => Object.assign(state, { isOver: true }).times);
  const gaps = times.slice(1).map((time, at) => Math.round(time - (times[at] ?? time))).sort((a, b) => a - b);
  report(`Longest frame while ${what}`, `${gaps.at(-1)} ms (95% within ${gaps[Math.floor(gaps.length * 0.95)]} ms)`);
}

function serverCpuSeconds() {
  const fields = readFileSync(`/proc/${server.process?.pid}/stat`, "utf8").split(") ")[1]?.split(" ") ?? [];
  return (Number(fields[11]) + Number(fields[12])) / TICKS_PER_SECOND;
}

/** @param {string} what @param {number} seconds */
async function timeIdleCpu(what, seconds) {
  const before = serverCpuSeconds();
  await sleep(seconds * 1000);
  report(what, `${((100 * (serverCpuSeconds() - before)) / seconds).toFixed(2)}% of a core, over ${seconds} s`);
}

try {
  const nodes = await registerMany(server, NODES - WORKERS);
  for (let at = 0; at < WORKERS; at += 1) (await new SyntheticNode(server, `worker-${at}`).register({ NodeClass: "worker" })).serve();
  await runJob(server, "shop", { count: 200, nodeClass: "worker" });
  // These drains have no room, so the first screen has findings to show.
  await server.drain({ selector: "class=worker", deadline: "1h" });
  console.log(`${NODES} nodes, of which ${WORKERS} have a stuck drain; Chromium ${browser.version()}`);

  await timeLoads("First screen", "#/", ".finding");
  await timeLoads("Fleet picture", "#/fleet", "#picture .cell");

  const { page } = await visit("#/fleet", "#picture .cell");
  await timeFrames("searching", page, async () => {
    const text = "node-00123";
    await page.getByLabel("Search").pressSequentially(text, { delay: 150 });
    for (let left = text.length; left > 0; left -= 1) await page.keyboard.press("Backspace", { delay: 150 });
  });
  await timeFrames("scrolling", page, async () => {
    for (const step of [...Array(30).fill(100), ...Array(30).fill(-100)]) await page.mouse.wheel(0, step).then(() => sleep(30));
  });
  await timeFrames("updating", page, async () => {
    for (const [at, node] of nodes.slice(0, 5).entries()) {
      await server.drain({ node: node.id });
      await sees(page.locator(".legend"), `${at + 1} drained`);
    }
  });
  await page.close();

  await timeIdleCpu("Server with no page", IDLE_SECONDS);
  for (let at = 0; at < PAGES; at += 1) await (at % 2 ? visit("#/fleet", "#picture .cell") : visit("#/", ".finding"));
  await timeIdleCpu(`Server with ${PAGES} pages, half on the fleet picture`, IDLE_SECONDS);
} finally {
  await browser.close();
  await server.close();
}
