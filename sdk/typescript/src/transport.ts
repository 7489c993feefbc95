/** Single HTTP exchanges with a server. It knows nothing of the routes, and repeats nothing. */

import http from "node:http";
import https from "node:https";
import type { Socket } from "node:net";
import { type Address, parseAddress } from "./address.js";
import { Answer, type Limits } from "./answer.js";
import { hasCode, messageOf, noConnection } from "./errors.js";
import { type Launch, LocalServer } from "./local-server.js";
import { Cut } from "./retry.js";
import { startDeadline } from "./time.js";

const CONNECT_SECONDS = 10;
const TCP_KEEPALIVE_MILLIS = 10_000;
const NOBODY_LISTENS = ["ECONNREFUSED", "ENOENT"];
const NETWORK_FAILURES = [
  ...NOBODY_LISTENS,
  ...["ECONNRESET", "ECONNABORTED", "EPIPE", "ENOTCONN", "ETIMEDOUT", "EAGAIN", "HPE_INVALID_EOF_STATE"],
  ...["EHOSTUNREACH", "EHOSTDOWN", "ENETUNREACH", "ENETDOWN", "EADDRNOTAVAIL", "EAI_AGAIN", "ENOTFOUND"],
];

/** How to reach a server, in a form that can be sent to another thread. */
export interface Settings {
  /** Without it, the SDK starts a server. */
  url?: string;
  launch?: Launch;
  apiKey?: string;
  ca?: string;
  retryFor: number;
  silence: number;
}

export type Body = Uint8Array | AsyncIterable<Uint8Array>;

export interface Exchange extends Limits {
  method: string;
  path: string;
  headers: http.OutgoingHttpHeaders;
  body?: Body;
  /** Takes the connection if the server switches protocols. */
  onUpgrade?: (socket: Socket) => void;
}

export class Transport {
  readonly retryFor: number;
  readonly silence: number;
  readonly #settings: Settings;
  readonly #server: Address | LocalServer;
  readonly #agent: http.Agent;
  #wasReached = false;

  constructor(settings: Settings) {
    this.retryFor = settings.retryFor;
    this.silence = settings.silence;
    this.#settings = settings;
    this.#server = settings.url === undefined ? new LocalServer(settings.launch) : parseAddress(settings.url);
    if (this.#server instanceof LocalServer || !this.#server.isSecure) {
      this.#agent = new http.Agent({ keepAlive: true, keepAliveMsecs: TCP_KEEPALIVE_MILLIS });
    } else {
      this.#agent = new https.Agent({ keepAlive: true, keepAliveMsecs: TCP_KEEPALIVE_MILLIS, ca: settings.ca });
    }
  }

  get isLocal(): boolean {
    return this.#server instanceof LocalServer || this.#server.isLocal;
  }

  /** The settings by which another thread reaches the same server. */
  share(): Settings {
    return this.#server instanceof LocalServer ? { ...this.#settings, launch: this.#server.launch } : this.#settings;
  }

  /** Gives the answer once its head has come. Throws `Cut` if another attempt may succeed. */
  async send(exchange: Exchange): Promise<Answer> {
    const address = this.#server instanceof LocalServer ? parseAddress(await this.#server.url()) : this.#server;
    const { signal, silence } = exchange;
    signal?.throwIfAborted();
    const request = this.#open(address, exchange);
    const answered = new Promise<Answer>((resolve, reject) => {
      request.on("error", (error) => reject(signal?.aborted ? signal.reason : this.#explain(error, address)));
      request.on("response", (response) => resolve(new Answer(request, response, exchange)));
      request.on("upgrade", (response, socket, head) => {
        socket.unshift(head);
        exchange.onUpgrade?.(socket);
        resolve(new Answer(request, response, exchange));
      });
      writeBody(request, exchange.body).catch((error) => {
        reject(error);
        request.destroy();
      });
    });
    const abort = () => request.destroy();
    const cancelDeadline = startDeadline(silence, () => request.destroy(timedOut(`no answer within ${silence} s`)));
    signal?.addEventListener("abort", abort);
    try {
      return await answered;
    } finally {
      cancelDeadline();
      signal?.removeEventListener("abort", abort);
    }
  }

  #open(address: Address, { method, path, headers }: Exchange): http.ClientRequest {
    const { apiKey } = this.#settings;
    const request = (address.isSecure ? https : http).request({
      ...address.target,
      agent: this.#agent,
      method,
      path: address.basePath + path,
      headers: apiKey ? { ...headers, authorization: `Bearer ${apiKey}` } : headers,
    });
    request.once("socket", (socket) => {
      if (!request.reusedSocket) {
        this.#watchConnect(request, socket);
      }
    });
    return request;
  }

  #watchConnect(request: http.ClientRequest, socket: Socket): void {
    const cancelDeadline = startDeadline(CONNECT_SECONDS, () => {
      request.destroy(timedOut(`no connection within ${CONNECT_SECONDS} s`));
    });
    const connected = () => {
      cancelDeadline();
      this.#wasReached = true;
      socket.setKeepAlive(true, TCP_KEEPALIVE_MILLIS);
    };
    request.once("close", cancelDeadline);
    if (socket.connecting) {
      socket.once("connect", connected);
    } else if (!socket.destroyed) {
      connected();
    }
  }

  #explain(error: Error, address: Address): Error {
    const why = `cannot reach ${address.url}: ${messageOf(error)}`;
    if (!hasCode(error, ...NETWORK_FAILURES)) {
      return noConnection(why, "check the URL, the rights to its socket, and for HTTPS the option ca");
    }
    if (this.#server instanceof LocalServer) {
      if (hasCode(error, ...NOBODY_LISTENS)) {
        this.#server.forget(address.url);
      }
      return new Cut(why);
    }
    return this.#wasReached ? new Cut(why) : noConnection(why);
  }
}

function timedOut(message: string): Error {
  return Object.assign(new Error(message), { code: "ETIMEDOUT" });
}

/** Throws only what the body's source throws. The request reports its own failures. */
async function writeBody(request: http.ClientRequest, body: Body | undefined): Promise<void> {
  if (body === undefined || body instanceof Uint8Array) {
    request.end(body);
    return;
  }
  for await (const chunk of body) {
    if (!request.destroyed && !request.write(chunk)) {
      await drainedOrClosed(request);
    }
    if (request.destroyed) {
      return;
    }
  }
  request.end();
}

function drainedOrClosed(request: http.ClientRequest): Promise<void> {
  return new Promise((resolve) => {
    const done = () => {
      request.off("drain", done).off("close", done);
      resolve();
    };
    request.on("drain", done).on("close", done);
  });
}
