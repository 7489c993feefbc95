/** Importing this gives the tests a home for berth, unless they have one. */

import assert from "node:assert/strict";
import { type ChildProcess, execFileSync, spawn } from "node:child_process";
import { createHash, randomBytes } from "node:crypto";
import { once } from "node:events";
import { mkdtempSync, readdirSync, readFileSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { setTimeout as delay } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import type { OutputChunk } from "berth-sandbox";

export const PACKAGE_FOLDER = fileURLToPath(new URL("..", import.meta.url));
export const KEY = "a-key-for-the-tests-only";
export const MIB = 1024 * 1024;

const PATIENCE_MILLIS = 300_000;

const scratch = mkdtempSync(join(tmpdir(), "berth-ts-"));
process.on("exit", () => rmSync(scratch, { recursive: true, force: true }));
process.env.BERTH_HOME ||= join(scratch, "home");
process.env.BERTH_NET = "none";
delete process.env.BERTH_URL;
delete process.env.BERTH_API_KEY;

export function program(): string {
  assert.ok(process.env.BERTH_PROGRAM, "set BERTH_PROGRAM to the berth that is to be tested");
  return process.env.BERTH_PROGRAM;
}

export function berth(...words: string[]): string {
  return execFileSync(program(), words, { encoding: "utf8" });
}

export function newFolder(): string {
  return mkdtempSync(join(scratch, "f"));
}

export function newName(): string {
  return `ts-${randomBytes(4).toString("hex")}`;
}

export function digest(data: Uint8Array): string {
  return createHash("sha256").update(data).digest("hex");
}

export async function collect<T>(items: AsyncIterable<T>): Promise<T[]> {
  const all: T[] = [];
  for await (const item of items) {
    all.push(item);
  }
  return all;
}

export async function textOf(output: AsyncIterable<OutputChunk>): Promise<string> {
  return Buffer.concat((await collect(output)).map((chunk) => chunk.data)).toString();
}

/** Reads output up to and including that text. */
export async function readUntil(output: AsyncIterable<OutputChunk>, wanted: string): Promise<string> {
  let text = "";
  for await (const chunk of output) {
    text += chunk.data.toString();
    if (text.includes(wanted)) {
      return text;
    }
  }
  assert.fail(`the output ended without ${wanted}: ${text}`);
}

/** Waits for what happens by itself and gives no notice. */
export async function eventually(what: string, hasHappened: () => boolean | Promise<boolean>): Promise<void> {
  const deadline = performance.now() + PATIENCE_MILLIS;
  while (!(await hasHappened())) {
    assert.ok(performance.now() < deadline, `gave up waiting until ${what}`);
    await delay(200);
  }
}

export interface Child {
  process: ChildProcess;
  nextLine(): Promise<string>;
  /** Its exit code, or its signal. */
  ended: Promise<number | string>;
  kill(): Promise<void>;
}

export function start(command: string, words: string[], env: NodeJS.ProcessEnv = {}): Child {
  const child = spawn(command, words, {
    cwd: PACKAGE_FOLDER,
    env: { ...process.env, ...env },
    stdio: ["pipe", "pipe", "inherit"],
  });
  const lines = createInterface({ input: child.stdout })[Symbol.asyncIterator]();
  const ended = once(child, "exit").then(([code, signal]) => code ?? signal);
  return {
    process: child,
    ended,
    async nextLine() {
      const line = await lines.next();
      assert.ok(!line.done, `${command} has closed its output`);
      return line.value;
    },
    async kill() {
      child.kill("SIGKILL");
      await ended;
    },
  };
}

/** Runs plain JavaScript, which has `Sandbox` and `Client`, as a script of its own. */
export function startScript(source: string, env: NodeJS.ProcessEnv = {}): Child {
  const module = `import { Client, Sandbox } from "berth-sandbox";\n${source}`;
  return start(process.execPath, ["--input-type=module", "--eval", module], env);
}

export interface Server extends Child {
  url: string;
}

/** A server on loopback, at a port of its choice. */
export async function startServer(...options: string[]): Promise<Server> {
  const words = ["api", "--listen", "127.0.0.1:0", "--end-with", String(process.pid), ...options];
  const child = start(program(), words, { BERTH_API_KEY: KEY });
  return { ...child, url: await child.nextLine() };
}

/** The servers that the SDK has started in that script. */
export function serversOf(script: number | undefined): number[] {
  const pids = readdirSync("/proc").filter((name) => /^\d+$/.test(name));
  return pids.filter((pid) => commandLine(pid).endsWith(`\0--end-with\0${script}\0`)).map(Number);
}

function commandLine(pid: string): string {
  try {
    return readFileSync(`/proc/${pid}/cmdline`, "utf8");
  } catch (error) {
    assert.match(String(error), /ENOENT|ESRCH/);
    return "";
  }
}
