/** The thread that renews leases. It goes on while the script's own event loop is blocked. */

import { parentPort } from "node:worker_threads";
import { Api } from "./api.js";
import { hasCode, messageOf } from "./errors.js";
import { debug } from "./log.js";
import { now } from "./time.js";
import { type Settings, Transport } from "./transport.js";

const RENEWALS_PER_LEASE = 4;
const RETRY_SECONDS = 0.25;
const LONGEST_PAUSE_SECONDS = 3600;

export interface Terms {
  /** Leases with the same number share their connections. */
  transportNumber: number;
  settings: Settings;
  path: string;
  sandboxId: string | undefined;
  seconds: number;
}

/** With terms it begins to renew that lease, and without them it stops. */
export interface Order {
  orderNumber: number;
  leaseNumber: number;
  terms?: Terms;
}

export type Report = { done: number } | { warning: string };

class Renewal {
  readonly #api: Api;
  readonly #seconds: number;
  readonly #finished: Promise<void>;
  #isStopped = false;
  #renewedAt = now();
  #hasWarned = false;
  #wake = () => {};

  constructor(api: Api, seconds: number) {
    this.#api = api;
    this.#seconds = seconds;
    this.#finished = this.#loop();
  }

  /** Waits for a renewal that is under way, which would otherwise bring back a lease that is then ended. */
  stop(): Promise<void> {
    this.#isStopped = true;
    this.#wake();
    return this.#finished;
  }

  async #loop(): Promise<void> {
    while (!this.#isStopped) {
      try {
        await this.#renew();
        await this.#pause(this.#renewedAt + this.#seconds / RENEWALS_PER_LEASE - now());
      } catch (error) {
        this.#noteFailure(error);
        await this.#pause(RETRY_SECONDS);
      }
    }
  }

  async #renew(): Promise<void> {
    const sentAt = now();
    await this.#api.once("PUT", "/lease", { json: { seconds: this.#seconds }, silence: this.#seconds / 2 });
    this.#renewedAt = sentAt;
    this.#hasWarned = false;
  }

  #noteFailure(error: unknown): void {
    debug("cannot renew %s: %s", this.#api.path, messageOf(error));
    if (hasCode(error, "no_such_sandbox")) {
      this.#isStopped = true;
    } else if (!this.#hasWarned && now() - this.#renewedAt > this.#seconds) {
      this.#hasWarned = true;
      report({ warning: `the lease of ${this.#api.path} could not be renewed in time: ${messageOf(error)}` });
    }
  }

  async #pause(seconds: number): Promise<void> {
    if (this.#isStopped) {
      return;
    }
    let timer: NodeJS.Timeout | undefined;
    await new Promise<void>((resolve) => {
      this.#wake = resolve;
      timer = setTimeout(resolve, Math.min(Math.max(seconds, 0), LONGEST_PAUSE_SECONDS) * 1000);
    });
    clearTimeout(timer);
  }
}

const transports = new Map<number, Transport>();
const renewals = new Map<number, Renewal>();

function report(message: Report): void {
  parentPort?.postMessage(message);
}

function begin(terms: Terms): Renewal {
  const transport = transports.get(terms.transportNumber) ?? new Transport(terms.settings);
  transports.set(terms.transportNumber, transport);
  return new Renewal(new Api(transport, terms.path, terms.sandboxId), terms.seconds);
}

parentPort?.on("message", async ({ orderNumber, leaseNumber, terms }: Order) => {
  if (terms !== undefined) {
    renewals.set(leaseNumber, begin(terms));
  } else {
    await renewals.get(leaseNumber)?.stop();
    renewals.delete(leaseNumber);
  }
  report({ done: orderNumber });
});
