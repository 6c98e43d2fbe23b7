// Tokens, and text that holds markup.

import assert from "node:assert/strict";
import { after, test } from "node:test";
import { audit, launch, open, section, sees } from "./support/browser.js";
import { SyntheticNode } from "./support/node.js";
import { QUIET, runJob } from "./support/scenes.js";
import { Server, until } from "./support/server.js";

const browser = await launch();
after(() => browser.close());

test("the page asks for a token, and shows only what it may read", async (t) => {
  const server = await Server.open(`${QUIET}[acl]\nenabled = true\n`);
  t.after(() => server.close());
  server.token = (await server.put("acl/bootstrap")).SecretID;
  const join = await server.put("acl/token", { Name: "nodes", Type: "node" });
  const node = (await new SyntheticNode(server, "only").register({}, join.SecretID)).serve();
  await server.put("namespace/secret", { Name: "secret" });
  await runJob(server, "shop", { count: 1 });
  await runJob(server, "payroll", { count: 1, namespace: "secret" });
  await server.drain({ node: node.id });
  const tokenFor = async (/** @type {string} */ Name, /** @type {string} */ Rules) => {
    await server.put(`acl/policy/${Name}`, { Name, Rules });
    return server.put("acl/token", { Name, Type: "client", Policies: [Name] });
  };
  const developer = await tokenFor("developer", 'namespace "default" { policy = "read" }');
  const operator = await tokenFor("operator", 'node { policy = "read" }');

  const page = await open(t, browser, server);
  /** @type {string[]} */
  const addresses = [];
  page.on("request", (request) => addresses.push(request.url(), page.url()));
  const enter = async (/** @type {string} */ secret) => {
    await page.getByLabel("Secret ID").fill(secret);
    await page.keyboard.press("Enter");
  };
  await enter("00000000-0000-4000-8000-000000000000");
  await sees(page.getByRole("alert"), "not found");
  await audit(page, "token");

  await enter(developer.SecretID);
  await sees(page, "This token may not read this");
  await audit(page, "refused");
  await page.getByRole("link", { name: "find a job" }).click();
  await page.getByLabel("Name or ID").fill("shop");
  await audit(page, "find");
  await page.getByLabel("Name or ID").press("Enter");
  await sees(section(page, "Allocations"), "shop.app[0]");
  await page.reload();
  await sees(section(page, "Allocations"), "shop.app[0]");
  await page.goto(`${server.address}/ui#/job/secret/payroll`);
  await sees(section(page, "Allocations"), "This token may not read this");

  await page.getByRole("button", { name: "Forget token" }).click();
  assert.equal(await page.evaluate(() => sessionStorage.length), 0);
  await enter(operator.SecretID);
  for (const hash of ["#/", `#/drain/${node.id}`]) {
    await page.goto(`${server.address}/ui${hash}`);
    await sees(page, "2 allocations");
    assert.doesNotMatch(await page.content(), /payroll|shop/);
  }

  assert.deepEqual(await page.context().storageState(), { cookies: [], origins: [] });
  for (const { SecretID } of [developer, operator]) assert.ok(![...addresses, server.log].join().includes(SecretID));

  await server.request("DELETE", `acl/token/${operator.AccessorID}`);
  await page.getByLabel("Secret ID").waitFor();
  assert.doesNotMatch(await page.content(), /2 allocations/);
});

test("names, reasons and the output of hooks stay text", async (t) => {
  const markup = "<img/src=x><b>bold</b>";
  const hook = `[hooks.noisy]\ncommand = ["printf", '${markup} \\033[31mred\\033[0m \\007 \u202etxt%d', "x"]\n`;
  const server = await Server.open(QUIET + hook);
  t.after(() => server.close());
  const job = "<i>job#?%&";
  const node = await new SyntheticNode(server, markup).register({ NodeClass: "<u>class", Meta: { "<s>key": `${markup}\u202e` } });
  node.serve();
  await new SyntheticNode(server, "spare").register({}).then((spare) => spare.serve());
  await runJob(server, job, { count: 2 });
  const roll = await server.drain({ node: node.id, hook: "noisy", reason: `<script>alert(1)</script>` });
  await until("the hook to fail", async () => (await server.get(`unmoor/fleet/${roll}`)).Status === "paused");

  const page = await open(t, browser, server);
  const screens = {
    "#/": [markup],
    "#/fleet?by=meta.%3Cs%3Ekey": [`${markup}\\u202e`],
    [`#/roll/${roll}`]: [`${markup} red \\u0007 \\u202etxt`, "<script>alert(1)</script>"],
    [`#/node/${node.id}`]: [markup, "<u>class"],
    [`#/job/default/${encodeURIComponent(job)}`]: [`${job}.app[0]`],
    "#/history": ["<script>alert(1)</script>"],
    "#/forecast?node=spare": [`${job}.app[0]`],
    [`#/node/${encodeURIComponent("<b>none")}`]: ["Not found", "<b>none"],
  };
  for (const [hash, texts] of Object.entries(screens)) {
    await page.goto(`${server.address}/ui${hash}`);
    await sees(page, ...texts);
    assert.equal(await page.locator("main").locator("img, b, i, u, s, script").count(), 0, hash);
    assert.doesNotMatch((await page.locator("main").textContent()) ?? "", /\p{Bidi_Control}/u, hash);
  }

  const policy = (await fetch(`${server.address}/ui`)).headers.get("Content-Security-Policy");
  assert.match(policy ?? "", /default-src 'none'.*require-trusted-types-for 'script'/);
});
