/** Leases, which make a sandbox go away with the script, however that ends. */

import { Worker } from "node:worker_threads";
import type { Api } from "./api.js";
import { BerthError, messageOf } from "./errors.js";
import type { Order, Report, Terms } from "./lease-worker.js";
import { warn } from "./log.js";
import type { Transport } from "./transport.js";

const LOCAL_SECONDS = 12;
const REMOTE_SECONDS = 60;

export function defaultLeaseSeconds(transport: Transport): number {
  return transport.isLocal ? LOCAL_SECONDS : REMOTE_SECONDS;
}

export class Lease {
  readonly #number = nextNumber();
  readonly #sandbox: Api;
  readonly #seconds: number;

  constructor(sandbox: Api, seconds: number) {
    this.#sandbox = sandbox;
    this.#seconds = seconds;
  }

  startRenewing(): Promise<void> {
    const { transport, path, sandboxId } = this.#sandbox;
    const transportNumber = transportNumbers.get(transport) ?? nextNumber();
    transportNumbers.set(transport, transportNumber);
    const terms = { transportNumber, settings: transport.share(), path, sandboxId, seconds: this.#seconds };
    return renewalThread().order(this.#number, terms);
  }

  /** Returns once no renewal is under way. */
  async stopRenewing(): Promise<void> {
    await thread?.order(this.#number);
  }
}

interface Waiter {
  resolve: () => void;
  reject: (error: Error) => void;
}

/** The script's side of the worker. It keeps the script alive only while an order is awaited. */
class RenewalThread {
  // The script's own flags, such as --input-type, may not suit a worker.
  readonly #worker = new Worker(new URL("lease-worker.js", import.meta.url), { execArgv: [] });
  readonly #waiters = new Map<number, Waiter>();

  constructor() {
    this.#worker.on("message", (report: Report) => this.#receive(report));
    this.#worker.on("error", (error) => this.#fail(error));
    this.#worker.unref();
  }

  order(leaseNumber: number, terms?: Terms): Promise<void> {
    const order: Order = { orderNumber: nextNumber(), leaseNumber, terms };
    return new Promise((resolve, reject) => {
      this.#worker.postMessage(order);
      this.#waiters.set(order.orderNumber, { resolve, reject });
      this.#worker.ref();
    });
  }

  #receive(report: Report): void {
    if ("warning" in report) {
      warn(report.warning);
      return;
    }
    this.#waiters.get(report.done)?.resolve();
    this.#waiters.delete(report.done);
    if (this.#waiters.size === 0) {
      this.#worker.unref();
    }
  }

  #fail(error: unknown): void {
    thread = undefined;
    const failure = new BerthError({
      code: "system_error",
      cause: `the thread that renews leases has failed: ${messageOf(error)}`,
      remedy: "if the script is bundled, leave berth-sandbox out of the bundle",
    });
    warn(failure.message);
    for (const waiter of this.#waiters.values()) {
      waiter.reject(failure);
    }
  }
}

const transportNumbers = new WeakMap<Transport, number>();
let thread: RenewalThread | undefined;
let lastNumber = 0;

function nextNumber(): number {
  lastNumber += 1;
  return lastNumber;
}

function renewalThread(): RenewalThread {
  thread ??= new RenewalThread();
  return thread;
}

/** Starts the thread ahead of its first lease, so that it loads while the sandbox boots. */
export function prepareRenewals(): void {
  renewalThread();
}
