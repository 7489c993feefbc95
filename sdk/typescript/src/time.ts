import { setTimeout as delay } from "node:timers/promises";

/** Node fires a longer timer at once. */
const LONGEST_TIMER_MILLIS = 2 ** 31 - 1;

/** Seconds on a clock that never jumps. */
export function now(): number {
  return performance.now() / 1000;
}

/** Sleeps, or throws the signal's reason. */
export async function sleep(seconds: number, signal?: AbortSignal): Promise<void> {
  try {
    await delay(toMillis(seconds), undefined, { signal });
  } catch (error) {
    signal?.throwIfAborted();
    throw error;
  }
}

/**
 * Calls `expire` after that time, unless the function that it returns is called first. What has arrived while the
 * event loop was blocked is read before that, so a busy script does not take its peer for a silent one.
 */
export function startDeadline(seconds: number | undefined, expire: () => void): () => void {
  if (seconds === undefined) {
    return () => {};
  }
  let lastChance: NodeJS.Immediate | undefined;
  const timer = setTimeout(() => {
    lastChance = setImmediate(expire);
  }, toMillis(seconds));
  return () => {
    clearTimeout(timer);
    clearImmediate(lastChance);
  };
}

function toMillis(seconds: number): number {
  return Math.min(seconds * 1000, LONGEST_TIMER_MILLIS);
}
