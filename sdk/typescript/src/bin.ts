#!/usr/bin/env node
/** The `berth` command, which runs the bundled program. */

import { spawn } from "node:child_process";
import { constants } from "node:os";
import { isatty } from "node:tty";
import { bundledProgram } from "./program.js";

const BERTH_FAILED = 125;

function fail(message: string): never {
  console.error(`berth: ${message}`);
  process.exit(BERTH_FAILED);
}

const program = bundledProgram();
if (program === undefined) {
  fail(
    `this package has no berth program for ${process.platform} on ${process.arch}; ` +
      "run berth on an x86-64 Linux host, and give the SDK its BERTH_URL",
  );
}

const child = spawn(program, process.argv.slice(2), { stdio: "inherit" });
child.on("error", (error) => fail(`cannot run ${program}: ${error.message}`));
child.on("exit", (code, signal) => process.exit(signal === null ? code : 128 + constants.signals[signal]));

for (const signal of ["SIGTERM", "SIGHUP"] as const) {
  process.on(signal, () => child.kill(signal));
}

// A terminal sends these to the program too, which must not get them twice.
const hasTerminal = [0, 1, 2].some(isatty);
for (const signal of ["SIGINT", "SIGQUIT"] as const) {
  process.on(signal, () => {
    if (!hasTerminal) {
      child.kill(signal);
    }
  });
}
