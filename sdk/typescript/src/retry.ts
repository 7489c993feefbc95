import { hasCode, messageOf, noConnection } from "./errors.js";
import { debug } from "./log.js";
import { now, sleep } from "./time.js";

const FIRST_DELAY_SECONDS = 0.01;
const LONGEST_DELAY_SECONDS = 1;
/** A working connection that lasts this long counts as progress, even if there was nothing to carry. */
const STEADY_SECONDS = 1;

/** A connection has failed in a way that the next one may not. It never reaches the SDK's caller. */
export class Cut extends Error {}

/** Paces the attempts of one call, and ends them when they get nowhere. */
export class Retry {
  readonly #patience: number;
  readonly #signal: AbortSignal | undefined;
  #delay = 0;
  #failingSince: number | undefined;

  constructor(patience: number, signal: AbortSignal | undefined) {
    this.#patience = patience;
    this.#signal = signal;
  }

  progressed(): void {
    this.#delay = 0;
    this.#failingSince = undefined;
  }

  /** Notes that a connection, which has just ended, had worked from that time on. */
  workedSince(time: number | undefined): void {
    if (time !== undefined && now() - time >= STEADY_SECONDS) {
      this.progressed();
    }
  }

  /** Returns when the next attempt is due. Throws if this error is to be the last. */
  async after(error: unknown): Promise<void> {
    this.#signal?.throwIfAborted();
    if (!isPassing(error)) {
      throw error;
    }
    this.#failingSince ??= now();
    if (now() - this.#failingSince >= this.#patience) {
      throw noConnection(`no progress for ${this.#patience} s: ${messageOf(error)}`);
    }
    debug("trying again in %d s: %s", this.#delay, messageOf(error));
    if (this.#delay > 0) {
      await sleep(this.#delay, this.#signal);
    }
    this.#delay = Math.min(Math.max(this.#delay * 2, FIRST_DELAY_SECONDS), LONGEST_DELAY_SECONDS);
  }

  /** Makes attempts until one succeeds. Each is told how many have failed. */
  async until<T>(attempt: (failures: number) => Promise<T>): Promise<T> {
    for (let failures = 0; ; failures++) {
      try {
        return await attempt(failures);
      } catch (error) {
        await this.after(error);
      }
    }
  }
}

export function isPassing(error: unknown): boolean {
  return error instanceof Cut || hasCode(error, "channel_lost");
}
