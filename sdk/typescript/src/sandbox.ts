import type { Socket } from "node:net";
import type { Api } from "./api.js";
import { checkOptions } from "./check.js";
import { type Client, defaultClient } from "./client.js";
import { COMMAND_OPTIONS, type Command, commandBody, type SpawnOptions } from "./command.js";
import { hasCode, messageOf } from "./errors.js";
import { sandboxEvents } from "./events.js";
import { Files } from "./files.js";
import type { ChannelInfo, ImageInfo, ProcessInfo, SandboxEvent, SandboxInfo, SnapshotInfo, Stats } from "./info.js";
import { defaultLeaseSeconds, Lease, prepareRenewals } from "./lease.js";
import { debug } from "./log.js";
import {
  type CallOptions,
  type ForkOptions,
  NEW_SANDBOX_OPTIONS,
  type NewSandboxOptions,
  SANDBOX_OPTIONS,
  type SandboxOptions,
  signalOnly,
  UPDATE_OPTIONS,
  type UpdateOptions,
} from "./options.js";
import { Process } from "./process.js";
import { type RunOptions, type RunResult, run } from "./run.js";
import { openTunnel } from "./tunnel.js";
import { segment } from "./wire.js";

export interface ConnectOptions extends CallOptions {
  /** By default the one for `BERTH_URL`, or for a server that the SDK starts. */
  client?: Client;
}

export interface CreateOptions extends SandboxOptions, ConnectOptions {}

export interface RestoreOptions extends NewSandboxOptions, ConnectOptions {}

export interface ListOptions extends ConnectOptions {
  /** Only sandboxes that have all of these. Null stands for any value. */
  labels?: Record<string, string | null>;
}

export interface StopOptions extends CallOptions {
  /** Seconds after which what is left is killed. 10 by default. */
  grace?: number;
}

export interface SnapshotOptions extends CallOptions {
  diskOnly?: boolean;
}

export interface CommitOptions extends CallOptions {
  /** Lines of a Dockerfile, such as `"ENV A=b"`. */
  changes?: string[];
}

export interface ChannelsOptions extends CallOptions {
  /** Closed ones too. */
  all?: boolean;
}

export interface EventsOptions extends CallOptions {
  /** Goes on with new events until the sandbox stops. */
  follow?: boolean;
}

/**
 * A handle of a Linux microVM. One from `create`, `restore` or `fork` owns its sandbox, which goes away when the
 * handle is disposed of or the script ends, unless it is kept.
 */
export class Sandbox implements AsyncDisposable {
  readonly name: string;
  /** Tells it from another sandbox that had or will have its name. */
  readonly id: string;
  readonly files: Files;
  readonly #client: Client;
  readonly #api: Api;
  /** Present while this handle owns the sandbox. */
  #lease: Lease | undefined;

  private constructor(client: Client, { name, id }: SandboxInfo) {
    this.name = name;
    this.id = id;
    this.#client = client;
    this.#api = client.api.under(`/sandboxes${segment(name)}`, id);
    this.files = new Files(this.#api);
  }

  /** Makes a sandbox, and returns once it runs. */
  static async create(image: string, options: CreateOptions = {}): Promise<Sandbox> {
    checkOptions(options, [...SANDBOX_OPTIONS, "client"]);
    const { client = defaultClient(), ...rest } = options;
    return Sandbox.#make(client, client.api.under("/sandboxes"), { ...rest, image });
  }

  /** Makes a sandbox from a snapshot. */
  static async restore(snapshot: string, options: RestoreOptions = {}): Promise<Sandbox> {
    checkOptions(options, [...NEW_SANDBOX_OPTIONS, "client"]);
    const { client = defaultClient(), ...rest } = options;
    return Sandbox.#make(client, client.api.under(`/snapshots${segment(snapshot)}/restore`), rest);
  }

  /** A handle of a sandbox that is there, in any state. Disposing of it removes nothing. */
  static async connect(name: string, options: ConnectOptions = {}): Promise<Sandbox> {
    checkOptions(options, ["client", "signal"]);
    const { client = defaultClient(), signal } = options;
    return new Sandbox(client, await client.api.get(`/sandboxes${segment(name)}`, { signal }));
  }

  static async list(options: ListOptions = {}): Promise<SandboxInfo[]> {
    checkOptions(options, ["labels", "client", "signal"]);
    const { client = defaultClient(), labels = {}, signal } = options;
    const label = Object.entries(labels).map(([key, value]) => (value === null ? key : `${key}=${value}`));
    return client.api.get("/sandboxes", { query: { label }, signal });
  }

  /** Even one that is to be kept starts with a lease, so that a script killed during the boot leaves nothing. */
  static async #make<T extends NewSandboxOptions>(client: Client, route: Api, options: T): Promise<Sandbox> {
    const { keep, signal, lease = defaultLeaseSeconds(route.transport), ...fields } = options;
    if (!keep) {
      prepareRenewals();
    }
    const sandbox = new Sandbox(client, await route.change("POST", "", { json: { ...fields, lease }, signal }));
    if (keep) {
      await sandbox.keep({ signal });
    } else {
      sandbox.#lease = new Lease(sandbox.#api, lease);
      await sandbox.#lease.startRenewing();
    }
    return sandbox;
  }

  /** Runs a command to its end. If the call is aborted or a callback throws, a process with no `id` is killed. */
  run(command: Command, options: RunOptions = {}): Promise<RunResult> {
    return run(this.#api, command, options);
  }

  /** Starts a command, whose output is recorded from its first byte. */
  async spawn(command: Command, options: SpawnOptions = {}): Promise<Process> {
    checkOptions(options, COMMAND_OPTIONS);
    const body = commandBody(command, options);
    await this.#api.repeat("POST", "/processes", { json: body, signal: options.signal });
    return this.process(body.id);
  }

  /** A handle of a process, whoever has started it. */
  process(id: string): Process {
    return new Process(this.#api, id);
  }

  async processes(options: CallOptions = {}): Promise<ProcessInfo[]> {
    return this.#api.get("/processes", signalOnly(options));
  }

  /** A TCP connection to a port in the guest. Each direction ends by itself, and a cut is not mended. */
  async tunnel(port: number, options: CallOptions = {}): Promise<Socket> {
    return openTunnel(this.#api, port, signalOnly(options).signal);
  }

  async info(options: CallOptions = {}): Promise<SandboxInfo> {
    return this.#api.get("", signalOnly(options));
  }

  async stats(options: CallOptions = {}): Promise<Stats> {
    return this.#api.get("/stats", signalOnly(options));
  }

  async channels(options: ChannelsOptions = {}): Promise<ChannelInfo[]> {
    checkOptions(options, ["all", "signal"]);
    return this.#api.get("/channels", { query: { all: options.all }, signal: options.signal });
  }

  /** What has happened to it, from the oldest event that is kept. */
  async *events(options: EventsOptions = {}): AsyncGenerator<SandboxEvent, void> {
    checkOptions(options, ["follow", "signal"]);
    yield* sandboxEvents(this.#api, options.follow ?? false, options.signal);
  }

  async update(options: UpdateOptions): Promise<SandboxInfo> {
    checkOptions(options, UPDATE_OPTIONS);
    const { signal, ...json } = options;
    return this.#api.change("PATCH", "", { json, signal });
  }

  async stop(options: StopOptions = {}): Promise<SandboxInfo> {
    checkOptions(options, ["grace", "signal"]);
    return this.#api.change("POST", "/stop", { query: { grace: options.grace }, signal: options.signal });
  }

  async start(options: CallOptions = {}): Promise<SandboxInfo> {
    return this.#api.change("POST", "/start", signalOnly(options));
  }

  /** Saves its memory and disk, and frees the host's memory. `start` or `resume` goes on from there. */
  async suspend(options: CallOptions = {}): Promise<SandboxInfo> {
    return this.#api.change("POST", "/suspend", signalOnly(options));
  }

  async pause(options: CallOptions = {}): Promise<SandboxInfo> {
    return this.#api.change("POST", "/pause", signalOnly(options));
  }

  async resume(options: CallOptions = {}): Promise<SandboxInfo> {
    return this.#api.change("POST", "/resume", signalOnly(options));
  }

  /** Makes a running copy. */
  async fork(options: ForkOptions = {}): Promise<Sandbox> {
    checkOptions(options, [...NEW_SANDBOX_OPTIONS, "diskOnly"]);
    return Sandbox.#make(this.#client, this.#api.under("/fork"), options);
  }

  async snapshot(name: string, options: SnapshotOptions = {}): Promise<SnapshotInfo> {
    checkOptions(options, ["diskOnly", "signal"]);
    const { signal, diskOnly } = options;
    return this.#api.change("POST", "/snapshot", { json: { name, diskOnly }, signal });
  }

  /** Stores its files and configuration as an image. */
  async commit(image: string, options: CommitOptions = {}): Promise<ImageInfo> {
    checkOptions(options, ["changes", "signal"]);
    const { signal, changes } = options;
    return this.#api.change("POST", "/commit", { json: { image, changes }, signal });
  }

  /** Ends its lease, so that it outlives the script and this handle. */
  async keep(options: CallOptions = {}): Promise<void> {
    const call = signalOnly(options);
    await this.#lease?.stopRenewing();
    try {
      await this.#api.repeat("DELETE", "/lease", call);
    } catch (error) {
      await this.#lease?.startRenewing();
      throw error;
    }
    this.#lease = undefined;
  }

  /** Kills and removes it, unless it is gone already. If that fails, a sandbox with a lease still goes away. */
  async remove(options: CallOptions = {}): Promise<void> {
    const call = signalOnly(options);
    try {
      await this.#api.change("DELETE", "", call);
    } catch (error) {
      if (!hasCode(error, "no_such_sandbox")) {
        throw error;
      }
      debug("nothing to remove: %s", messageOf(error));
    } finally {
      await this.#lease?.stopRenewing();
      this.#lease = undefined;
    }
  }

  async [Symbol.asyncDispose](): Promise<void> {
    if (this.#lease !== undefined) {
      await this.remove();
    }
  }
}
