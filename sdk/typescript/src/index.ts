export { Client, type ClientOptions } from "./client.js";
export type { Command, CommandOptions, SpawnOptions, TerminalSize } from "./command.js";
export type { Data, Parts, Source } from "./data.js";
export {
  AuthenticationError,
  BerthError,
  CommandNotFoundError,
  ConnectionError,
  FileNotFoundError,
  LimitError,
  NotAllowedError,
  OutputGoneError,
  SandboxLostError,
  SandboxNotFoundError,
  WaitTimeoutError,
} from "./errors.js";
export type { DepthOptions, FileOptions, Files, ModeOptions, ReadOptions, RecursiveOptions } from "./files.js";
export type * from "./info.js";
export type { CallOptions, ForkOptions, Mount, Secret, Size, UpdateOptions } from "./options.js";
export type { OutputChunk } from "./output.js";
export type { OutputOptions, Process, SignalOptions, WaitOptions } from "./process.js";
export type { OutputCallback, RunOptions, RunResult } from "./run.js";
export type * from "./sandbox.js";
export { Sandbox } from "./sandbox.js";
export type { ExitStatus } from "./status.js";
export type { Images, PullOptions, Snapshots, VolumeOptions, Volumes } from "./stores.js";
