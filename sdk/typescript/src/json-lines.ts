import type { Answer } from "./answer.js";
import type { Api } from "./api.js";
import type { Problem } from "./errors.js";
import type { Retry } from "./retry.js";
import { now } from "./time.js";
import { decodeJson } from "./wire.js";

/** The events of one answer in JSON lines. It drops keepalives, and throws the event `error`. */
export async function* readEvents<T>(api: Api, answer: Answer, retry: Retry): AsyncGenerator<T, void> {
  const openedAt = now();
  try {
    for await (const line of answer.lines()) {
      const event = decodeJson<{ event: string } & Problem>(line);
      if (event.event === "error") {
        throw api.error(event);
      }
      if (event.event !== "keepalive") {
        yield event as T;
      }
    }
  } finally {
    retry.workedSince(openedAt);
  }
}
