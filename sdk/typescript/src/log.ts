import { debuglog } from "node:util";

/** Tells of what the SDK has got over by itself. `NODE_DEBUG=berth` shows it. */
export const debug: (format: string, ...values: unknown[]) => void = debuglog("berth");

/** Tells of a failure that has no caller to be thrown at. */
export function warn(message: string): void {
  process.emitWarning(message, "BerthWarning");
}
