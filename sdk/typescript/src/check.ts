/** Checks for callers that no compiler has checked. */

import { invalidArgument } from "./errors.js";

/** Refuses unknown options, since a misspelt `net` or `timeout` must not pass for an absent one. */
export function checkOptions<T extends object>(options: T, known: readonly (keyof T & string)[]): void {
  if (typeof options !== "object" || options === null || Array.isArray(options)) {
    throw invalidArgument("the options are not an object", `write { name: value }, with any of ${known.join(", ")}`);
  }
  for (const key of Object.keys(options)) {
    if (!known.some((name) => name === key)) {
      throw invalidArgument(`there is no option ${key}`, `the options are ${known.join(", ")}`);
    }
  }
}

/** Refuses what is neither absent nor a time. */
export function checkSeconds(name: string, seconds: number | undefined): void {
  if (seconds !== undefined && !(typeof seconds === "number" && seconds >= 0)) {
    throw invalidArgument(`${name} is ${seconds}`, "give a number of seconds");
  }
}
