/** Translates between JavaScript's camelCase and the API's snake_case. */

import { invalidArgument, protocolError } from "./errors.js";

/** The keys inside these fields are the user's own. */
const VERBATIM_FIELDS = new Set(["env", "labels"]);

export type Query = Record<string, string | number | boolean | string[] | undefined>;

export function encodeJson(value: object): Buffer {
  return Buffer.from(JSON.stringify(renameKeys(value, toSnakeCase), refuseNonFinite));
}

export function decodeJson<T>(text: string): T {
  try {
    return renameKeys(JSON.parse(text), toCamelCase) as T;
  } catch (error) {
    throw protocolError(`the server sent ${JSON.stringify(text.slice(0, 200))}, which is not JSON (${error})`);
  }
}

export function encodeQuery(query: Query = {}): string {
  const pairs: string[] = [];
  for (const [key, values] of Object.entries(query)) {
    for (const value of [values ?? []].flat()) {
      pairs.push(`${key}=${encodeURIComponent(value)}`);
    }
  }
  return pairs.length === 0 ? "" : `?${pairs.join("&")}`;
}

/** A name as one step of a URL's path. */
export function segment(name: string): string {
  if (typeof name !== "string" || name === "") {
    throw invalidArgument(`${JSON.stringify(name)} is not a name`);
  }
  return `/${encodeURIComponent(name)}`;
}

function renameKeys(value: unknown, rename: (key: string) => string): unknown {
  if (Array.isArray(value)) {
    return value.map((item) => renameKeys(item, rename));
  }
  if (typeof value !== "object" || value === null) {
    return value;
  }
  const fields = Object.entries(value).map(([key, field]) => [
    rename(key),
    VERBATIM_FIELDS.has(key) ? field : renameKeys(field, rename),
  ]);
  return Object.fromEntries(fields);
}

/** JSON would spell NaN as null, which the server takes for "no limit". */
function refuseNonFinite(key: string, value: unknown): unknown {
  if (typeof value === "number" && !Number.isFinite(value)) {
    throw invalidArgument(`${toCamelCase(key)} is ${value}`, "give a finite number");
  }
  return value;
}

function toSnakeCase(key: string): string {
  return key.replace(/[A-Z]/g, (letter) => `_${letter.toLowerCase()}`);
}

function toCamelCase(key: string): string {
  return key.replace(/_([a-z])/g, (_, letter: string) => letter.toUpperCase());
}
