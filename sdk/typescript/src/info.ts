/** What the server tells. A newer server may add fields. Moments are strings in RFC 3339. */

import type { Mount } from "./options.js";

export type SandboxState = "starting" | "running" | "unresponsive" | "paused" | "stopping" | "stopped" | "crashed";

export interface ServerInfo {
  version: string;
  /** The engine that a sandbox would get. */
  engine: "kvm" | "emulated";
}

export interface SandboxInfo {
  /** Tells it from another sandbox that had or will have its name. */
  id: string;
  name: string;
  state: SandboxState;
  reason: string | null;
  /** Counts its boots and restores. */
  generation: number;
  engine: "kvm" | "emulated" | null;
  image: string;
  createdAt: string;
  command: string[] | null;
  cpus: number;
  memoryBytes: number;
  diskBytes: number;
  ports: PublishedPort[];
  mounts: Mount[];
  network: NetworkPolicy;
  secrets: SecretUse[];
  labels: Record<string, string>;
  /** It is `stopped`, and will go on from its saved memory. */
  suspended: boolean;
  ttlSeconds: number | null;
  idleSeconds: number | null;
  onExpire: "stop" | "suspend" | "remove";
  expiresAt: string | null;
}

export interface PublishedPort {
  /** Such as `"127.0.0.1:40312"`. */
  host: string;
  guest: number;
  transport: "tcp" | "udp";
}

export interface NetworkPolicy {
  /** Whether every public address can be reached. */
  public: boolean;
  allow: string[];
  deny: string[];
}

export interface SecretUse {
  name: string;
  hosts: string[];
  /** What the guest has in place of the value. */
  placeholder: string;
}

export interface ProcessInfo {
  id: string;
  pid: number | null;
  command: string[];
  generation: number;
  state: "running" | "exited" | "lost";
  /** The command's own code, and so null after a signal. */
  exitCode: number | null;
  signal: number | null;
  timedOut: boolean;
  oomKilled: boolean;
  /** How much it has written. */
  stdoutBytes: number;
  stderrBytes: number;
}

export interface ChannelInfo {
  id: string;
  kind: string;
  process: string | null;
  target: string | null;
  parent: string | null;
  name: string | null;
  rule: string | null;
  generation: number;
  state: "opening" | "open" | "half_closed" | "closed";
  reason: string | null;
  detail: string | null;
  closedBy: string | null;
  /** What went into the guest. */
  bytesIn: number;
  bytesOut: number;
  openedAt: string;
  closedAt: string | null;
}

export interface GuestUsage {
  memoryTotalBytes: number;
  memoryAvailableBytes: number;
  diskTotalBytes: number;
  diskUsedBytes: number;
  cpuMicros: number;
  tasks: number;
}

export interface Stats {
  guest: GuestUsage | null;
  openChannels: number;
  runningProcesses: number;
  hostDiskBytes: number;
  bootMillis: number;
  fromTemplate: boolean;
}

export type SandboxEvent = { time: string } & (
  | { event: "sandbox"; generation: number; state: SandboxState; reason: string | null }
  | ({ event: "channel_opened" | "channel_closed" } & ChannelInfo)
  | ({ event: "process_ended" } & ProcessInfo)
  | { event: "out_of_memory"; generation: number; process: string | null; kills: number }
);

export interface FileEntry {
  name: string;
  path: string;
  type: "file" | "folder" | "link" | "other";
  size: number;
  mode: number;
  owner: string;
  group: string;
  modifiedAt: string;
  linkTarget: string | null;
}

/** `watching` comes first, once changes are seen. `overflow` says that some may have been missed. */
export type FileEvent =
  | { event: "watching" | "overflow" }
  | { event: "created" | "written" | "removed" | "renamed" | "attributes"; path: string };

export interface SnapshotInfo {
  name: string;
  sandbox: string;
  image: string;
  createdAt: string;
  sizeBytes: number;
  diskOnly: boolean;
}

export interface ImageInfo {
  name: string;
  id: string;
  sizeBytes: number;
  storedAt: string;
}

export interface PullProgress {
  stage: string;
  layer: string;
  done: number;
  total: number;
}

export interface VolumeInfo {
  name: string;
  createdAt: string | null;
  sizeBytes: number;
  hostBytes: number;
  usedBy: string[];
  heldBy: string[];
}
