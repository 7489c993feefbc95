import { randomBytes } from "node:crypto";
import { inspect } from "node:util";
import { invalidArgument } from "./errors.js";
import type { CallOptions } from "./options.js";

/** The words of a command, or a line for `/bin/sh -c`. */
export type Command = string | readonly string[];

export interface TerminalSize {
  rows: number;
  columns: number;
}

export interface CommandOptions extends CallOptions {
  /** One id starts one process, however often it is asked for. By default it is random. */
  id?: string;
  env?: Record<string, string>;
  workdir?: string;
  user?: string;
  /** Seconds after which the process is killed, with all that it has started. */
  timeout?: number;
  /** Runs it on a terminal, whose output all counts as stdout. `true` is 24 rows by 80 columns. */
  terminal?: boolean | TerminalSize;
}

export interface SpawnOptions extends CommandOptions {
  /** Keeps its input open for `write`. */
  stdin?: boolean;
}

/** The body of a request that starts a process. */
export interface CommandBody extends Omit<SpawnOptions, "signal"> {
  terminal?: TerminalSize;
  id: string;
  command: readonly string[];
}

export const COMMAND_OPTIONS = ["id", "env", "workdir", "user", "timeout", "terminal", "stdin", "signal"] as const;

export function commandBody(command: Command, options: SpawnOptions): CommandBody {
  const words = typeof command === "string" ? ["/bin/sh", "-c", command] : command;
  if (!Array.isArray(words)) {
    throw invalidArgument(`a command cannot be of type ${typeof command}`, "give a string or an array of strings");
  }
  const { id = randomBytes(12).toString("hex"), env, workdir, user, timeout, terminal, stdin } = options;
  return { id, command: words, env, workdir, user, timeout, terminal: terminalSize(terminal), stdin };
}

function terminalSize(terminal: CommandOptions["terminal"]): TerminalSize | undefined {
  if (terminal === true) {
    return { rows: 24, columns: 80 };
  }
  if (terminal === undefined || terminal === null || terminal === false) {
    return undefined;
  }
  if (!Number.isInteger(terminal.rows) || !Number.isInteger(terminal.columns) || Object.keys(terminal).length > 2) {
    throw invalidArgument(`terminal cannot be ${inspect(terminal)}`, "give { rows, columns }, or true for 24 by 80");
  }
  return { rows: terminal.rows, columns: terminal.columns };
}
