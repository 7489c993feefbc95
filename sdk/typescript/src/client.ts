import { Api } from "./api.js";
import { checkOptions, checkSeconds } from "./check.js";
import { invalidArgument } from "./errors.js";
import type { ServerInfo } from "./info.js";
import { type CallOptions, signalOnly } from "./options.js";
import { Images, Snapshots, Volumes } from "./stores.js";
import { Transport } from "./transport.js";

export interface ClientOptions {
  /** `http://…`, `https://…` or `unix:///PATH`. By default `BERTH_URL`; without that, the SDK starts a server. */
  url?: string;
  /** By default `BERTH_API_KEY`, which is sent only to `BERTH_URL`. */
  apiKey?: string;
  /** The authorities to trust for HTTPS, in PEM, in place of Node's own. */
  ca?: string | Uint8Array;
  /** Seconds without any progress after which a call throws `ConnectionError`. 60 by default. */
  retryFor?: number;
  /** Seconds of silence after which a stream reconnects. 30 by default; a server speaks every 10. */
  silence?: number;
}

/** A way to a `berth api`. It connects on first use, and needs no closing. */
export class Client {
  readonly images: Images;
  readonly volumes: Volumes;
  readonly snapshots: Snapshots;
  /** @internal */
  readonly api: Api;

  constructor(options: ClientOptions = {}) {
    checkOptions(options, ["url", "apiKey", "ca", "retryFor", "silence"]);
    checkSeconds("retryFor", options.retryFor);
    checkSeconds("silence", options.silence);
    const defaultUrl = process.env.BERTH_URL || undefined;
    const { url = defaultUrl, retryFor = 60, silence = 30 } = options;
    const apiKey = cleanKey(options.apiKey ?? (url === defaultUrl ? process.env.BERTH_API_KEY : undefined));
    const ca = options.ca === undefined ? undefined : Buffer.from(options.ca).toString();
    this.api = new Api(new Transport({ url, apiKey, ca, retryFor, silence }));
    this.images = new Images(this.api);
    this.volumes = new Volumes(this.api);
    this.snapshots = new Snapshots(this.api);
  }

  async info(options: CallOptions = {}): Promise<ServerInfo> {
    return this.api.get("/info", signalOnly(options));
  }
}

/** A key from a file often has a line end or a byte order mark, and `trim` takes both. */
function cleanKey(apiKey: string | undefined): string | undefined {
  const key = apiKey?.trim();
  if (key !== undefined && /[^ -~\xa0-\xff]/.test(key)) {
    throw invalidArgument("the API key has a character that HTTP cannot carry", "check apiKey or BERTH_API_KEY");
  }
  return key;
}

let shared: { variables: string; client: Client } | undefined;

/** The client of calls that are given none. It follows changes of `BERTH_URL` and `BERTH_API_KEY`. */
export function defaultClient(): Client {
  const variables = JSON.stringify([process.env.BERTH_URL, process.env.BERTH_API_KEY]);
  if (shared?.variables !== variables) {
    shared = { variables, client: new Client() };
  }
  return shared.client;
}
