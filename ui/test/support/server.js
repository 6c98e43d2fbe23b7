// A real `unmoor server` on a loopback port, with its own data directory.

import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { createServer } from "node:net";
import { tmpdir } from "node:os";
import { join, resolve } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";

const BINARY = resolve(process.env.UNMOOR_BIN ?? fileURLToPath(new URL("../../../target/debug/unmoor", import.meta.url)));

/** Waits for a truthy result. @template T @param {string} what @param {() => T | Promise<T>} check */
export async function until(what, check) {
  const deadline = Date.now() + 30_000;
  for (;;) {
    const result = await check();
    if (result) return result;
    if (Date.now() > deadline) throw new Error(`timed out waiting for ${what}`);
    await sleep(50);
  }
}

async function freePort() {
  const listener = createServer().listen(0, "127.0.0.1");
  await once(listener, "listening");
  const { port } = /** @type {import("node:net").AddressInfo} */ (listener.address());
  await once(listener.close(), "close");
  return port;
}

export class Server {
  /** With access control, a management token. */
  token = "";
  address = "";
  log = "";
  /** @type {import("node:child_process").ChildProcess | undefined} */
  process;
  #directory = mkdtempSync(join(tmpdir(), "unmoor-ui-"));
  #closed = new AbortController();
  /** Ends when the server is closed for good. */
  signal = this.#closed.signal;

  /** @param {string} config */
  static async open(config) {
    const server = new Server();
    writeFileSync(join(server.#directory, "unmoor.toml"), config);
    server.address = `http://127.0.0.1:${await freePort()}`;
    await server.start();
    return server;
  }

  async start() {
    const args = ["server", "--listen", new URL(this.address).host, "--data-dir", "data", "--config", "unmoor.toml"];
    const child = spawn(BINARY, args, { cwd: this.#directory, stdio: ["ignore", "ignore", "pipe"] });
    this.process = child;
    child.stderr.on("data", (text) => (this.log = (this.log + text).slice(-1_000_000)));
    const kill = () => child.kill("SIGKILL");
    process.once("exit", kill);
    child.once("exit", () => process.off("exit", kill));
    await once(child, "spawn").catch(() => {
      throw new Error(`cannot run ${BINARY}; run \`cargo build\`, or set UNMOOR_BIN`);
    });
    await until("the server", async () => {
      if (child.exitCode !== null) throw new Error(`the server has ended:\n${this.log}`);
      return fetch(`${this.address}/v1/agent/health`).then((reply) => reply.ok, () => false);
    });
  }

  async stop() {
    if (this.process?.kill("SIGKILL")) await once(this.process, "exit");
  }

  async close() {
    this.#closed.abort();
    await this.stop();
    rmSync(this.#directory, { recursive: true, force: true });
  }

  /** @param {string} method @param {string} path Under /v1. @param {unknown} [body] @param {Record<string, string>} [headers] */
  async request(method, path, body, headers = { "X-Nomad-Token": this.token }) {
    const reply = await fetch(`${this.address}/v1/${path}`, { method, headers, body: JSON.stringify(body) });
    const text = await reply.text();
    if (!reply.ok) throw new Error(`${method} ${path}: ${reply.status} ${text}`);
    return { json: text ? JSON.parse(text) : null, index: reply.headers.get("X-Nomad-Index") };
  }

  /** @param {string} path */
  async get(path) {
    return (await this.request("GET", path)).json;
  }

  /** @param {string} path @param {unknown} [body] */
  async put(path, body) {
    return (await this.request("PUT", path, body)).json;
  }

  /** @param {Record<string, string>} query @returns {Promise<string>} The ID of the roll, if it is one. */
  async drain(query) {
    const { FleetDrain } = await this.put(`unmoor/drain?${new URLSearchParams(query)}`);
    return FleetDrain?.ID ?? FleetDrain;
  }
}
