import { orAbort } from "./abort.js";
import type { Api } from "./api.js";
import { checkOptions, checkSeconds } from "./check.js";
import type { TerminalSize } from "./command.js";
import { adoptSource, type Source } from "./data.js";
import { hasCode, invalidArgument, messageOf, SandboxLostError, WaitTimeoutError } from "./errors.js";
import type { ProcessInfo } from "./info.js";
import { appendInput, endInput } from "./input.js";
import { debug } from "./log.js";
import { type CallOptions, signalOnly } from "./options.js";
import { type OutputChunk, OutputReader } from "./output.js";
import { type ExitStatus, toExitStatus } from "./status.js";
import { now } from "./time.js";
import { segment } from "./wire.js";

/** A wait is made of requests this long, so that a silent server shows. */
const POLL_SECONDS = 10;

export interface OutputOptions extends CallOptions {
  /** The offset to begin at, 0 by default. */
  stdout?: number;
  stderr?: number;
  /** Begins at the oldest bytes that are kept, in place of offsets. */
  oldest?: boolean;
  /** With false, it ends at what has been written so far, and not at the exit. */
  follow?: boolean;
}

export interface WaitOptions extends CallOptions {
  /** Seconds after which it throws `WaitTimeoutError`. The process runs on. */
  timeout?: number;
}

export interface SignalOptions extends CallOptions {
  /** Reaches all that the process has started, and not only its group. */
  tree?: boolean;
}

/** A process in a sandbox. It depends on no connection and on no script. */
export class Process {
  readonly id: string;
  readonly #api: Api;
  #lastInput: Promise<unknown> = Promise.resolve();

  /** @internal */
  constructor(sandbox: Api, id: string) {
    this.id = id;
    this.#api = processApi(sandbox, id);
  }

  async info(options: CallOptions = {}): Promise<ProcessInfo> {
    return this.#api.get("", signalOnly(options));
  }

  /** What it writes, each byte once, through any cut of the connection. */
  async *output(options: OutputOptions = {}): AsyncGenerator<OutputChunk, void> {
    checkOptions(options, ["stdout", "stderr", "oldest", "follow", "signal"]);
    const { stdout = 0, stderr = 0, oldest, follow = true, signal } = options;
    if (oldest && (stdout !== 0 || stderr !== 0)) {
      throw invalidArgument("oldest cannot be combined with an offset");
    }
    yield* new OutputReader(this.#api, { from: oldest ? undefined : { stdout, stderr }, follow, signal }).chunks();
  }

  async wait(options: WaitOptions = {}): Promise<ExitStatus> {
    checkOptions(options, ["timeout", "signal"]);
    checkSeconds("timeout", options.timeout);
    const deadline = now() + (options.timeout ?? Infinity);
    do {
      const info = await this.#poll(deadline, options.signal);
      if (info?.state === "exited") {
        return toExitStatus(info);
      }
      if (info?.state === "lost") {
        throw new SandboxLostError({ code: "process_lost", cause: `the sandbox ended before the process ${this.id}` });
      }
    } while (now() < deadline);
    throw new WaitTimeoutError({
      code: "wait_timeout",
      cause: `the process ${this.id} was not seen to end within ${options.timeout} s`,
      remedy: "wait again, or kill it",
    });
  }

  /** Adds to its input, and returns once the guest has all. Writes arrive in the order of the calls. */
  async write(data: Source, options: CallOptions = {}): Promise<void> {
    adoptSource(data);
    const { signal } = signalOnly(options);
    await this.#afterEarlierInput(() => appendInput(this.#api, data, signal), signal);
  }

  /** Ends its input, after the writes that are under way. */
  async closeInput(options: CallOptions = {}): Promise<void> {
    const { signal } = signalOnly(options);
    await this.#afterEarlierInput(() => endInput(this.#api, signal), signal);
  }

  /** Sends a signal, such as `"TERM"` or 15, to its group. */
  async signal(name: string | number, options: SignalOptions = {}): Promise<void> {
    checkOptions(options, ["tree", "signal"]);
    const json = { signal: String(name), tree: options.tree };
    await this.#api.change("POST", "/signal", { json, signal: options.signal });
  }

  /** Kills it and all that it has started, unless they have ended. Its output and status stay. */
  async kill(options: CallOptions = {}): Promise<void> {
    try {
      await this.signal("KILL", { ...signalOnly(options), tree: true });
    } catch (error) {
      if (!hasCode(error, "process_ended")) {
        throw error;
      }
      debug("nothing to kill: %s", messageOf(error));
    }
  }

  async resize(size: TerminalSize, options: CallOptions = {}): Promise<void> {
    checkOptions(size, ["rows", "columns"]);
    await this.#api.change("POST", "/resize", { ...signalOnly(options), json: size });
  }

  /** Kills it, forgets its output and status, and frees its id. */
  async remove(options: CallOptions = {}): Promise<void> {
    await this.#api.change("DELETE", "", signalOnly(options));
  }

  /** Gives nothing if the deadline passes while the server is out of reach. */
  #poll(deadline: number, signal: AbortSignal | undefined): Promise<ProcessInfo | undefined> {
    return this.#api.retry(signal).until(async (failures) => {
      const left = Math.max(deadline - now(), 0);
      if (failures > 1 && left === 0) {
        return undefined;
      }
      // After a cut, an answer that comes at once shows that the server is there, however short connections are.
      const timeout = failures === 0 ? Math.min(left, POLL_SECONDS) : 0;
      const silence = timeout + this.#api.transport.silence;
      return this.#api.once<ProcessInfo>("GET", "/wait", { query: { timeout: timeout.toFixed(3) }, signal, silence });
    });
  }

  #afterEarlierInput(send: () => Promise<void>, signal: AbortSignal | undefined): Promise<void> {
    const sent = this.#lastInput.then(send);
    this.#lastInput = Promise.allSettled([sent]);
    return orAbort(sent, signal);
  }
}

/** @internal */
export function processApi(sandbox: Api, id: string): Api {
  return sandbox.under(`/processes${segment(id)}`);
}
