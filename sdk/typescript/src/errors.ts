/** What the server says of a failure. The SDK's own failures have the same form. */
export interface Problem {
  code: string;
  cause: string;
  remedy?: string | null;
}

/** Any failure of berth. A command that exits with a status other than 0 is not one. */
export class BerthError extends Error {
  /** The kind of failure. Its spelling is stable, unlike that of the message. */
  readonly code: string;
  /** What went wrong. */
  override readonly cause: string;
  /** What to do about it, if that is known. */
  readonly remedy: string | undefined;
  /** The HTTP status, if the failure came as one. */
  readonly status: number | undefined;

  constructor(problem: Problem, status?: number) {
    super(problem.remedy ? `${problem.cause}; ${problem.remedy}` : problem.cause);
    this.name = new.target.name;
    this.code = problem.code;
    this.cause = problem.cause;
    this.remedy = problem.remedy || undefined;
    this.status = status;
  }
}

/** The key is missing or wrong. */
export class AuthenticationError extends BerthError {}
/** The command is not in the guest. */
export class CommandNotFoundError extends BerthError {}
/** The server cannot be started or reached, or has been out of reach for too long. */
export class ConnectionError extends BerthError {}
/** The guest has nothing at that path. */
export class FileNotFoundError extends BerthError {}
/** A cap of the server or a limit of the sandbox is reached. */
export class LimitError extends BerthError {}
/** The server does not let a remote caller do that. */
export class NotAllowedError extends BerthError {}
/** Output at that offset is no longer kept. */
export class OutputGoneError extends BerthError {}
/** The sandbox has stopped, crashed or vanished under a command or a handle. */
export class SandboxLostError extends BerthError {}
/** No sandbox has that name. */
export class SandboxNotFoundError extends BerthError {}
/** `wait` has given up. The process runs on. */
export class WaitTimeoutError extends BerthError {}

const CLASS_OF_CODE = new Map<string, typeof BerthError>([
  ["command_not_found", CommandNotFoundError],
  ["limit_reached", LimitError],
  ["no_such_file", FileNotFoundError],
  ["no_such_sandbox", SandboxNotFoundError],
  ["not_allowed", NotAllowedError],
  ["not_running", SandboxLostError],
  ["output_gone", OutputGoneError],
  ["process_lost", SandboxLostError],
  ["stale", SandboxLostError],
  ["stopping", SandboxLostError],
]);

/** The error for what the server has said. A handle's sandbox was there once, so if it is missing it is lost. */
export function errorFrom(problem: Problem, isOfHandle: boolean, status?: number): BerthError {
  if (status === 401) {
    return new AuthenticationError(problem, status);
  }
  if (isOfHandle && problem.code === "no_such_sandbox") {
    return new SandboxLostError(problem, status);
  }
  const ErrorClass = CLASS_OF_CODE.get(problem.code) ?? BerthError;
  return new ErrorClass(problem, status);
}

export function invalidArgument(cause: string, remedy?: string): BerthError {
  return new BerthError({ code: "invalid_argument", cause, remedy });
}

export function protocolError(cause: string, status?: number): BerthError {
  return new BerthError({ code: "protocol_error", cause, remedy: "check that the URL is that of `berth api`" }, status);
}

export function noConnection(cause: string, remedy = "check that `berth api` runs there"): ConnectionError {
  return new ConnectionError({ code: "no_connection", cause, remedy });
}

/** Whether an error of berth or of Node has one of these codes. */
export function hasCode(error: unknown, ...codes: string[]): boolean {
  return typeof error === "object" && error !== null && "code" in error && codes.includes(String(error.code));
}

export function messageOf(error: unknown): string {
  if (error instanceof AggregateError) {
    return error.errors.map(messageOf).join(", ");
  }
  return error instanceof Error ? error.message : String(error);
}
