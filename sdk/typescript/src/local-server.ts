/** The `berth api` that the SDK starts when it has no URL. */

import { spawn } from "node:child_process";
import type { Socket } from "node:net";
import { type ConnectionError, noConnection } from "./errors.js";
import { debug } from "./log.js";
import { findProgram } from "./program.js";
import { startDeadline } from "./time.js";

const START_SECONDS = 60;
const KEPT_STDERR_CHARACTERS = 8192;

/** What it takes to start the server again as it was, also from another thread. */
export interface Launch {
  program: string;
  env: NodeJS.ProcessEnv;
  /** Where it was last known to listen. */
  url?: string;
}

export class LocalServer {
  #launch: Launch | undefined;
  #starting: Promise<string> | undefined;

  constructor(launch?: Launch) {
    this.#launch = launch;
  }

  get launch(): Launch {
    this.#launch ??= { program: findProgram(process.env), env: { ...process.env } };
    return this.#launch;
  }

  /** Its URL, once it listens. */
  async url(): Promise<string> {
    if (this.launch.url !== undefined) {
      return this.launch.url;
    }
    this.#starting ??= this.#start();
    return this.#starting;
  }

  /** Notes that nothing listens at this URL any more, so that the next call starts another server. */
  forget(url: string): void {
    if (this.launch.url === url) {
      this.launch.url = undefined;
    }
  }

  async #start(): Promise<string> {
    try {
      this.launch.url = await startServer(this.launch);
      return this.launch.url;
    } finally {
      this.#starting = undefined;
    }
  }
}

async function startServer({ program, env }: Launch): Promise<string> {
  // In a session of its own, so that a script can still clean up after Ctrl-C.
  const child = spawn(program, ["api", "--end-with", String(process.pid)], {
    env,
    detached: true,
    stdio: ["ignore", "pipe", "pipe"],
  });
  let stdout = "";
  let stderr = "";
  let cancelDeadline = () => {};
  const started = new Promise<string>((resolve, reject) => {
    const fail = (how: string) => reject(startFailure(program, how, stderr));
    child.on("error", (error) => fail(`cannot be run (${error.message})`));
    child.on("close", (code, signal) => fail(`ended with ${signal ?? `status ${code}`}`));
    child.stderr.setEncoding("utf8").on("data", (text: string) => {
      debug("the server says: %s", text.trimEnd());
      stderr = (stderr + text).slice(-KEPT_STDERR_CHARACTERS);
    });
    child.stdout.setEncoding("utf8").on("data", (text: string) => {
      stdout += text;
      if (stdout.includes("\n")) {
        resolve(stdout.slice(0, stdout.indexOf("\n")));
      }
    });
    cancelDeadline = startDeadline(START_SECONDS, () => {
      child.kill("SIGKILL");
      fail(`did not listen within ${START_SECONDS} s`);
    });
  });
  child.unref();
  for (const pipe of [child.stdout, child.stderr]) {
    (pipe as Socket | undefined)?.unref();
  }
  return started.finally(cancelDeadline);
}

function startFailure(program: string, how: string, stderr: string): ConnectionError {
  const said = stderr.trim() === "" ? "" : `: ${stderr.trim()}`;
  return noConnection(`\`${program} api\` ${how}${said}`, "mend that, or set BERTH_URL to a running server");
}
