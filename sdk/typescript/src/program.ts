/** Finds the `berth` program. */

import { accessSync, constants, realpathSync, statSync } from "node:fs";
import { delimiter, join, resolve } from "node:path";
import { fileURLToPath } from "node:url";
import { ConnectionError } from "./errors.js";
import { debug } from "./log.js";

/** The program inside this package, if there is one that this machine can run. */
export function bundledProgram(): string | undefined {
  if (process.platform !== "linux" || process.arch !== "x64") {
    return undefined;
  }
  const path = fileURLToPath(new URL("../bundle/bin/berth", import.meta.url));
  return isExecutable(path) ? path : undefined;
}

export function findProgram(env: NodeJS.ProcessEnv): string {
  const program = env.BERTH_PROGRAM || bundledProgram() || programOnPath(env.PATH ?? "");
  if (program === undefined) {
    throw new ConnectionError({
      code: "missing_program",
      cause: `this package has no berth program for ${process.platform} on ${process.arch}, and none is on PATH`,
      remedy: "set BERTH_URL and BERTH_API_KEY to those of a `berth api` on a Linux host",
    });
  }
  return program;
}

function programOnPath(searchPath: string): string | undefined {
  const folders = searchPath.split(delimiter).filter((folder) => folder !== "");
  return folders.map((folder) => resolve(folder, "berth")).find((path) => isExecutable(path) && !isLauncher(path));
}

/** Whether this is the `berth` command of this package, or of another copy of it, which only runs the bundle. */
function isLauncher(path: string): boolean {
  const target = realpathSync(path);
  return (
    target === fileURLToPath(new URL("bin.js", import.meta.url)) ||
    target.endsWith(join("berth-sandbox", "dist", "bin.js")) ||
    target.endsWith(join("node_modules", ".bin", "berth"))
  );
}

function isExecutable(path: string): boolean {
  try {
    accessSync(path, constants.X_OK);
    return statSync(path).isFile();
  } catch (error) {
    debug("no program: %s", String(error));
    return false;
  }
}
