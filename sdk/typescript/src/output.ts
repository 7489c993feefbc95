import type { Answer } from "./answer.js";
import type { Api, Call } from "./api.js";
import { OutputGoneError, type Problem } from "./errors.js";
import { FRAMES_TYPE, FrameParser } from "./frames.js";
import { Cut, type Retry } from "./retry.js";
import { type ExitStatus, type RawStatus, toExitStatus } from "./status.js";
import { now } from "./time.js";
import { decodeJson } from "./wire.js";

/** A part of what a process has written. It may end within a line, or within a character. */
export interface OutputChunk {
  stream: "stdout" | "stderr";
  /** How many bytes of that stream come before it. */
  offset: number;
  data: Buffer;
}

interface Offsets {
  stdout: number;
  stderr: number;
}

type OutputEvent =
  | ({ event: "attached" } & Offsets)
  | ({ event: "exited" } & RawStatus)
  | ({ event: "error" } & Problem)
  | { event: "keepalive" | "caught_up" };

export interface Reading {
  /** Without them it begins at the oldest bytes that are kept. */
  from: Offsets | undefined;
  follow: boolean;
  signal: AbortSignal | undefined;
  /** Starts the process. It takes the place of the request for output until the process is known to be there. */
  start?: (call: Call) => Promise<Answer>;
  /** Called once, when the process is known to be there. */
  onAttached?: () => void;
}

/** Reads a process's output over as many connections as it takes. */
export class OutputReader {
  /** Set once the output has been read up to the process's exit. */
  status: ExitStatus | undefined;
  readonly #api: Api;
  readonly #reading: Reading;
  readonly #retry: Retry;
  #offsets: Offsets | undefined;
  #hasAttached = false;
  #attachedAt: number | undefined;

  constructor(process: Api, reading: Reading) {
    this.#api = process;
    this.#reading = reading;
    this.#retry = process.retry(reading.signal);
    this.#offsets = reading.from;
  }

  async *chunks(): AsyncGenerator<OutputChunk, void> {
    while (true) {
      this.#attachedAt = undefined;
      try {
        yield* this.#read(await this.#connect());
        return;
      } catch (error) {
        this.#retry.workedSince(this.#attachedAt);
        await this.#retry.after(error);
      }
    }
  }

  #connect(): Promise<Answer> {
    const { start, follow, signal } = this.#reading;
    const call = { headers: { accept: FRAMES_TYPE }, signal, silence: this.#api.transport.silence };
    if (start !== undefined && !this.#hasAttached) {
      return start(call);
    }
    return this.#api.open("GET", "/output", { ...call, query: { ...this.#offsets, follow } });
  }

  async *#read(answer: Answer): AsyncGenerator<OutputChunk, void> {
    const parser = new FrameParser();
    for await (const chunk of answer.chunks()) {
      for (const { kind, data } of parser.parse(chunk)) {
        if (kind !== "event") {
          yield this.#advance(kind, data);
          continue;
        }
        const event = decodeJson<OutputEvent>(data.toString());
        this.#note(event);
        if (event.event === "exited" || event.event === "caught_up") {
          answer.expectEnd();
          return;
        }
      }
    }
    throw new Cut("the output ended before its last event");
  }

  #advance(stream: OutputChunk["stream"], data: Buffer): OutputChunk {
    this.#offsets ??= { stdout: 0, stderr: 0 };
    const offset = this.#offsets[stream];
    this.#offsets[stream] += data.length;
    this.#retry.progressed();
    return { stream, offset, data };
  }

  #note(event: OutputEvent): void {
    if (event.event === "attached") {
      this.#attach(event);
    } else if (event.event === "exited") {
      this.status = toExitStatus(event);
    } else if (event.event === "error") {
      throw this.#api.error(event);
    }
  }

  #attach({ stdout, stderr }: Offsets): void {
    this.#offsets ??= { stdout, stderr };
    if (stdout !== this.#offsets.stdout || stderr !== this.#offsets.stderr) {
      throw new OutputGoneError({
        code: "output_gone",
        cause: `the output that is kept begins at byte ${stdout} of stdout and ${stderr} of stderr`,
        remedy: "read the rest with output({ oldest: true })",
      });
    }
    this.#attachedAt = now();
    if (!this.#hasAttached) {
      this.#hasAttached = true;
      this.#reading.onAttached?.();
    }
  }
}
