/** The options of sandboxes. Times are in seconds. */

import { checkOptions } from "./check.js";

export interface CallOptions {
  /** Ends the call, which then throws the signal's reason. */
  signal?: AbortSignal;
}

/** A number of bytes, or a string such as `"512M"`. */
export type Size = number | string;

export interface Mount {
  type: "volume" | "bind" | "tmpfs";
  /** A volume's name, or an absolute path on the host. */
  source?: string;
  target: string;
  readOnly?: boolean;
}

/** A value that stays on the host. The guest's variable `name` is a placeholder that works towards `hosts`. */
export interface Secret {
  name: string;
  /** An update may leave them out, to change only the value. */
  hosts?: string[];
  /** By default the value of the server's variable `name`. */
  value?: string;
}

/** What can be given at the start, and changed later. */
export interface ChangeableOptions extends CallOptions {
  /** A change of this, of `memory` or of `disk` holds from the next start. */
  cpus?: number;
  memory?: Size;
  disk?: Size;
  net?: "none" | "public";
  allow?: string[];
  deny?: string[];
  /** Such as `"0:8000"`, for any free port of the host. */
  publish?: string[];
  secrets?: Secret[];
  /** Authorities for the secrets' hosts, in PEM. */
  secretCa?: string;
  labels?: Record<string, string>;
  /** A deadline, or null for none. */
  ttl?: number | null;
  /** The longest time with no client attached and no byte moved, or null for no limit. */
  idle?: number | null;
  onExpire?: "stop" | "suspend" | "remove";
}

export interface UpdateOptions extends ChangeableOptions {
  /** Ports of the guest, such as `8000` or `"53/udp"`. */
  unpublish?: (number | string)[];
  removeLabels?: string[];
  removeSecrets?: string[];
}

/** The options of each way to make a sandbox. */
export interface NewSandboxOptions extends CallOptions {
  name?: string;
  /** Lets the sandbox outlive the script and the handle. */
  keep?: boolean;
  /** How long the sandbox outlasts a script that is killed or cut off: 12 for a local server, and otherwise 60. */
  lease?: number;
}

export interface ForkOptions extends NewSandboxOptions {
  /** Copies the disk and not the memory, so that the copy boots. */
  diskOnly?: boolean;
}

export interface SandboxOptions extends ChangeableOptions, NewSandboxOptions {
  pull?: "missing" | "always" | "never";
  /** The words of a main process, at whose exit the sandbox stops. */
  command?: string[];
  env?: Record<string, string>;
  workdir?: string;
  user?: string;
  hostname?: string;
  engine?: "auto" | "kvm" | "emulated";
  kernel?: string;
  proxy?: string;
  mounts?: Mount[];
  readOnly?: boolean;
  /** Boots, where it could start from a template. */
  cold?: boolean;
  /** The host's cap for recorded output. */
  keepOutput?: Size;
  dns?: string[];
  /** Authorities for the guest to trust, in PEM. */
  trustCa?: string;
}

const CHANGEABLE = [
  ...(["cpus", "memory", "disk", "net", "allow", "deny", "publish", "secrets", "secretCa"] as const),
  ...(["labels", "ttl", "idle", "onExpire"] as const),
];

export const NEW_SANDBOX_OPTIONS = ["name", "keep", "lease", "signal"] as const;

export const UPDATE_OPTIONS = [...CHANGEABLE, "unpublish", "removeLabels", "removeSecrets", "signal"] as const;

export const SANDBOX_OPTIONS = [
  ...NEW_SANDBOX_OPTIONS,
  ...CHANGEABLE,
  ...(["pull", "command", "env", "workdir", "user", "hostname", "engine", "kernel", "proxy", "mounts"] as const),
  ...(["readOnly", "cold", "keepOutput", "dns", "trustCa"] as const),
];

/** Checks the options of a call that takes a signal and no more. */
export function signalOnly(options: CallOptions): CallOptions {
  checkOptions(options, ["signal"]);
  return options;
}
