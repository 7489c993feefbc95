/** Runs a command to its end. */

import { onAbort } from "./abort.js";
import type { Api } from "./api.js";
import { checkOptions } from "./check.js";
import { COMMAND_OPTIONS, type Command, type CommandBody, type CommandOptions, commandBody } from "./command.js";
import { adoptSource, type Source } from "./data.js";
import { ConnectionError, hasCode, messageOf, protocolError, SandboxLostError } from "./errors.js";
import { feedInput } from "./input.js";
import { debug, warn } from "./log.js";
import { OutputReader } from "./output.js";
import { Process, processApi } from "./process.js";
import type { ExitStatus } from "./status.js";

const KILL_MILLIS = 10_000;
const EAGER_TEXT_BYTES = 64 * 1024;

/** Takes a part of a stream. If it gives a promise, the next part waits for that. */
export type OutputCallback = (data: Buffer) => unknown;

export interface RunOptions extends CommandOptions {
  /** All of its input, which is sent while the output is read. */
  stdin?: Source;
  /** Gets stdout as it comes, in place of the result. */
  onStdout?: OutputCallback;
  /** Gets stderr as it comes, in place of the result. */
  onStderr?: OutputCallback;
}

export interface RunResult extends ExitStatus {
  /** As UTF-8, with U+FFFD for what is not. */
  readonly stdout: string;
  readonly stderr: string;
  /** Exactly what it wrote. */
  readonly stdoutBytes: Buffer;
  readonly stderrBytes: Buffer;
}

export async function run(sandbox: Api, command: Command, options: RunOptions): Promise<RunResult> {
  checkOptions(options, [...COMMAND_OPTIONS, "onStdout", "onStderr"]);
  options.signal?.throwIfAborted();
  if (options.stdin !== undefined) {
    adoptSource(options.stdin);
  }
  const body = commandBody(command, { ...options, stdin: options.stdin !== undefined });
  const stdout: Buffer[] = [];
  const stderr: Buffer[] = [];
  const callbacks: Callbacks = {
    stdout: options.onStdout ?? ((data) => stdout.push(data)),
    stderr: options.onStderr ?? ((data) => stderr.push(data)),
  };
  const status = await communicate(sandbox, body, callbacks, options);
  return toResult(status, Buffer.concat(stdout), Buffer.concat(stderr));
}

interface Callbacks {
  stdout: OutputCallback;
  stderr: OutputCallback;
}

/** Starts the process, and moves its input and output at once. A failure of either ends the other. */
async function communicate(
  sandbox: Api,
  body: CommandBody,
  callbacks: Callbacks,
  options: RunOptions,
): Promise<ExitStatus> {
  const process = processApi(sandbox, body.id);
  const both = new AbortController();
  const stopListening = onAbort(options.signal, () => both.abort(options.signal?.reason));
  let hasStarted = false;
  const reader = new OutputReader(process, {
    from: { stdout: 0, stderr: 0 },
    follow: true,
    signal: both.signal,
    start: (call) => sandbox.open("POST", "/run", { ...call, json: body }),
    onAttached: () => {
      hasStarted = true;
      if (options.stdin !== undefined) {
        feedInput(process, options.stdin, options.terminal === undefined, both.signal).catch((error) =>
          both.abort(error),
        );
      }
    },
  });
  try {
    return await deliver(reader, callbacks);
  } catch (error) {
    both.abort(error);
    // Nobody else knows a random id, so such a process would run on out of reach.
    if (options.id === undefined && (hasStarted || options.signal?.aborted)) {
      await killAbandoned(new Process(sandbox, body.id), error);
    }
    throw error;
  } finally {
    stopListening();
    if (options.stdin !== undefined) {
      both.abort();
    }
  }
}

async function deliver(reader: OutputReader, callbacks: Callbacks): Promise<ExitStatus> {
  for await (const { stream, data } of reader.chunks()) {
    await callbacks[stream](data);
  }
  if (reader.status === undefined) {
    throw protocolError("the output has ended without a status");
  }
  return reader.status;
}

async function killAbandoned(process: Process, why: unknown): Promise<void> {
  if (why instanceof SandboxLostError || why instanceof ConnectionError) {
    return;
  }
  try {
    await process.kill({ signal: AbortSignal.timeout(KILL_MILLIS) });
  } catch (error) {
    if (error instanceof SandboxLostError || hasCode(error, "no_such_process")) {
      debug("nothing to kill: %s", messageOf(error));
    } else {
      warn(`the process ${process.id} may run on, as it could not be killed: ${messageOf(error)}`);
    }
  }
}

function toResult(status: ExitStatus, stdoutBytes: Buffer, stderrBytes: Buffer): RunResult {
  const result = { ...status, stdoutBytes, stderrBytes } as RunResult;
  defineText(result, "stdout", stdoutBytes);
  defineText(result, "stderr", stderrBytes);
  return result;
}

/** Much output is decoded only on demand: it may be binary, or more than a string can hold. */
function defineText(result: RunResult, name: string, bytes: Buffer): void {
  let text: string | undefined;
  const decode = () => {
    text ??= bytes.toString();
    return text;
  };
  const property = bytes.length <= EAGER_TEXT_BYTES ? { value: decode() } : { get: decode };
  Object.defineProperty(result, name, { ...property, enumerable: true });
}
