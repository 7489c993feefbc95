import type { ClientRequest, IncomingHttpHeaders, IncomingMessage } from "node:http";
import { StringDecoder } from "node:string_decoder";
import { Cut } from "./retry.js";
import { startDeadline } from "./time.js";

const READ_AHEAD_BYTES = 256 * 1024;
const LINGER_MILLIS = 1000;

/** What can end the wait for an answer. */
export interface Limits {
  signal?: AbortSignal;
  /** Seconds without a byte after which the server counts as gone. Time in which nobody reads does not count. */
  silence?: number;
}

/**
 * An HTTP response. Node's own iterator drops what it has buffered when the connection breaks, so that a short-lived
 * connection would deliver nothing. This gives those bytes first, and then throws `Cut`.
 */
export class Answer {
  readonly status: number;
  readonly headers: IncomingHttpHeaders;
  readonly #request: ClientRequest;
  readonly #response: IncomingMessage;
  readonly #limits: Limits;
  readonly #queue: Buffer[] = [];
  #queuedBytes = 0;
  #hasEnded = false;
  #isFinishing = false;
  #cut: Cut | undefined;
  #wake = () => {};

  constructor(request: ClientRequest, response: IncomingMessage, limits: Limits) {
    this.status = response.statusCode ?? 0;
    this.headers = response.headers;
    this.#request = request;
    this.#response = response;
    this.#limits = limits;
    response.on("data", (chunk: Buffer) => this.#accept(chunk));
    response.on("error", (error) => this.#fail(`the answer was cut (${error.message})`));
    response.on("close", () => this.#fail("the answer was cut"));
    response.on("end", () => {
      this.#hasEnded = true;
      this.#wake();
    });
    this.#ownSocket()?.unref();
  }

  /** The body. Leaving the loop closes the connection. */
  async *chunks(): AsyncGenerator<Buffer, void> {
    try {
      while (true) {
        this.#limits.signal?.throwIfAborted();
        const chunk = this.#queue.shift();
        if (chunk !== undefined) {
          this.#queuedBytes -= chunk.length;
          yield chunk;
        } else if (this.#hasEnded) {
          return;
        } else if (this.#cut !== undefined) {
          throw this.#cut;
        } else {
          await this.#waitForMore();
        }
      }
    } finally {
      this.#close();
    }
  }

  async *lines(): AsyncGenerator<string, void> {
    const decoder = new StringDecoder();
    let unfinished = "";
    for await (const chunk of this.chunks()) {
      const lines = (unfinished + decoder.write(chunk)).split("\n");
      unfinished = lines.pop() ?? "";
      yield* lines;
    }
    if (unfinished !== "") {
      throw new Cut("the answer ended within a line");
    }
  }

  async text(): Promise<string> {
    const chunks: Buffer[] = [];
    for await (const chunk of this.chunks()) {
      chunks.push(chunk);
    }
    return Buffer.concat(chunks).toString();
  }

  /** Says that only the body's end is still to come, so that the connection is worth keeping for another request. */
  expectEnd(): void {
    this.#isFinishing = true;
  }

  #accept(chunk: Buffer): void {
    this.#queue.push(chunk);
    this.#queuedBytes += chunk.length;
    if (this.#queuedBytes >= READ_AHEAD_BYTES) {
      this.#response.pause();
    }
    this.#wake();
  }

  #fail(why: string): void {
    if (!this.#hasEnded) {
      this.#cut ??= new Cut(why);
      this.#wake();
    }
  }

  /** The socket keeps the script alive only during this wait, so an abandoned iterator does not. */
  async #waitForMore(): Promise<void> {
    const { signal, silence } = this.#limits;
    const woken = new Promise<void>((resolve) => {
      this.#wake = resolve;
    });
    const cancelDeadline = startDeadline(silence, () => this.#fail(`the server was silent for ${silence} s`));
    signal?.addEventListener("abort", this.#wake);
    this.#ownSocket()?.ref();
    this.#response.resume();
    await woken;
    this.#ownSocket()?.unref();
    signal?.removeEventListener("abort", this.#wake);
    cancelDeadline();
  }

  /** Once the response is complete, its socket may be serving another request. */
  #ownSocket(): IncomingMessage["socket"] | undefined {
    return this.#response.complete ? undefined : this.#response.socket;
  }

  #close(): void {
    if (this.#response.complete && this.#request.writableFinished) {
      this.#response.resume();
    } else if (this.#isFinishing) {
      this.#ownSocket()?.unref();
      this.#response.resume();
      const timer = setTimeout(() => this.#ownSocket()?.destroy(), LINGER_MILLIS).unref();
      this.#response.once("close", () => clearTimeout(timer));
    } else {
      this.#request.destroy();
    }
  }
}
