const TIMED_OUT = 124;
const SIGNALLED = 128;

/** How a process has ended. */
export interface ExitStatus {
  /** As a shell shows it: the command's own, 128 plus the signal, or 124 after a timeout. */
  exitCode: number;
  /** The number of the signal that ended it. */
  signal: number | null;
  timedOut: boolean;
  /** The guest's kernel killed it for want of memory. */
  oomKilled: boolean;
}

/** A status as the server gives it, with a code or a signal. */
export interface RawStatus {
  exitCode?: number | null;
  signal?: number | null;
  timedOut: boolean;
  oomKilled: boolean;
}

export function toExitStatus({ exitCode, signal = null, timedOut, oomKilled }: RawStatus): ExitStatus {
  const ownCode = exitCode ?? SIGNALLED + (signal ?? 0);
  return { exitCode: timedOut ? TIMED_OUT : ownCode, signal, timedOut, oomKilled };
}
