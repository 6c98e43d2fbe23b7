// Chromium, and tabs that note whatever the page must never do.

import assert from "node:assert/strict";
import { existsSync, mkdirSync } from "node:fs";
import { delimiter, join, resolve } from "node:path";
import { fileURLToPath } from "node:url";
import axe from "axe-core";
import { chromium } from "playwright-core";

/** @typedef {import("playwright-core").Page} Page */

const FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"];

export function launch() {
  const name = process.env.CHROMIUM_BIN || "chromium";
  const executablePath = (process.env.PATH ?? "").split(delimiter).map((directory) => resolve(directory, name)).find(existsSync);
  if (!executablePath) throw new Error(`${name} was not found; install Chromium, or set CHROMIUM_BIN`);
  return chromium.launch({ executablePath, args: FLAGS });
}

/** Serves ui/page in place of the files in the binary, under the binary's own headers. @param {Page} page @param {string} address */
export async function serveFromDisk(page, address) {
  const policy = (await fetch(`${address}/ui`)).headers.get("Content-Security-Policy") ?? "";
  await page.route(/\/ui(\/[\w.-]+)?$/, (route) => {
    const file = new URL(route.request().url()).pathname.split("/ui/")[1] ?? "index.html";
    const path = fileURLToPath(new URL(`../../page/${file}`, import.meta.url));
    return route.fulfill({ path, headers: { "Content-Security-Policy": policy } });
  });
}

/**
 * Opens the page. When the test ends, it fails if the page has thrown, broken its content security policy, or sent
 * anything but a GET to its own server.
 * @param {import("node:test").TestContext} test @param {import("playwright-core").Browser} browser
 * @param {{ address: string }} server @param {string} hash
 */
export async function open(test, browser, { address }, hash = "#/") {
  const context = await browser.newContext({ viewport: { width: 1200, height: 800 }, locale: "en-GB", permissions: ["clipboard-read", "clipboard-write"] });
  const page = await context.newPage();
  page.setDefaultTimeout(20_000);
  /** @type {string[]} */
  const offences = [];
  page.on("pageerror", (error) => offences.push(String(error.stack)));
  page.on("request", (request) => {
    const isAllowed = request.method() === "GET" && request.url().startsWith(`${address}/`);
    if (!isAllowed) offences.push(`${request.method()} ${request.url()}`);
  });
  await page.exposeFunction("noteViolation", (/** @type {string} */ text) => offences.push(text));
  await page.addInitScript(`addEventListener("securitypolicyviolation", (e) => noteViolation(e.violatedDirective + " " + e.blockedURI))`);
  test.after(async () => {
    await context.close();
    assert.deepEqual(offences, []);
  });
  if (process.env.UNMOOR_UI_FROM_DISK) await serveFromDisk(page, address);
  await page.goto(`${address}/ui${hash}`);
  return page;
}

/** Waits until each text shows. @param {Page | import("playwright-core").Locator} within @param {...(string | RegExp)} texts */
export async function sees(within, ...texts) {
  for (const text of texts) await within.getByText(text).filter({ visible: true }).first().waitFor();
}

/** @param {Page} page @param {string} title */
export const section = (page, title) => page.locator("section", { has: page.getByRole("heading", { name: title, exact: true }) });

/** @param {Page} page */
export const copied = (page) => page.evaluate(() => navigator.clipboard.readText());

const LOOKS = /** @type {const} */ ([
  { look: "phone", colorScheme: "light", width: 360 },
  { look: "dark", colorScheme: "dark", width: 1200 },
  { look: "light", colorScheme: "light", width: 1200 },
]);

/** In each look, nothing may stick out sideways, and axe may find nothing serious. @param {Page} page @param {string} name */
export async function audit(page, name) {
  await page.evaluate(axe.source);
  for (const { look, colorScheme, width } of LOOKS) {
    await page.emulateMedia({ colorScheme });
    await page.setViewportSize({ width, height: 800 });
    await page.evaluate(() => new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done))));
    const directory = process.env.UNMOOR_UI_SCREENSHOTS;
    if (directory) {
      mkdirSync(directory, { recursive: true });
      await page.screenshot({ path: join(directory, `${name}-${look}.png`), fullPage: true, caret: "initial" });
    }
    assert.ok(await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth), `${name}, ${look}: too wide`);
    // Only colours differ in the dark.
    const options = { preload: false, resultTypes: ["violations"], runOnly: look === "dark" ? ["color-contrast", "link-in-text-block"] : undefined };
    /** @type {axe.Result[]} */
    const violations = await page.evaluate(`axe.run(${JSON.stringify(options)}).then((results) => results.violations)`);
    const serious = violations.filter(({ impact }) => impact === "serious" || impact === "critical");
    assert.deepEqual(serious.map(({ id, nodes }) => `${id}: ${nodes[0]?.html} ${nodes[0]?.failureSummary}`), [], `${name}, ${look}`);
  }
}
