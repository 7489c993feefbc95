import type { Api } from "./api.js";
import type { SandboxEvent } from "./info.js";
import { readEvents } from "./json-lines.js";

/** A sandbox's events, each once. Every connection begins at the oldest, so those that were given are skipped. */
export async function* sandboxEvents(
  sandbox: Api,
  follow: boolean,
  signal: AbortSignal | undefined,
): AsyncGenerator<SandboxEvent, void> {
  const retry = sandbox.retry(signal);
  const { silence } = sandbox.transport;
  const position = new Position();
  while (true) {
    try {
      const answer = await sandbox.open("GET", "/events", { query: { follow }, signal, silence });
      let isCatchingUp = true;
      for await (const event of readEvents<SandboxEvent>(sandbox, answer, retry)) {
        isCatchingUp &&= position.hasPassed(event);
        if (!isCatchingUp) {
          position.pass(event);
          retry.progressed();
          yield event;
        }
      }
      return;
    } catch (error) {
      await retry.after(error);
    }
  }
}

/** A place in the events. It is a time and not a count, since the oldest events are dropped. */
class Position {
  #time = -Infinity;
  readonly #eventsAtThatTime = new Set<string>();

  hasPassed(event: SandboxEvent): boolean {
    return Date.parse(event.time) < this.#time || this.#eventsAtThatTime.has(JSON.stringify(event));
  }

  pass(event: SandboxEvent): void {
    if (Date.parse(event.time) > this.#time) {
      this.#time = Date.parse(event.time);
      this.#eventsAtThatTime.clear();
    }
    this.#eventsAtThatTime.add(JSON.stringify(event));
  }
}
