import { randomUUID } from "node:crypto";
import type { OutgoingHttpHeaders } from "node:http";
import type { Answer } from "./answer.js";
import { type BerthError, errorFrom, type Problem, protocolError } from "./errors.js";
import { Cut, Retry } from "./retry.js";
import type { Exchange, Transport } from "./transport.js";
import { decodeJson, encodeJson, encodeQuery, type Query } from "./wire.js";

/** What a reverse proxy answers while the server behind it is away. */
const GATEWAY_STATUSES = [502, 503, 504];

export type Method = "GET" | "POST" | "PUT" | "PATCH" | "DELETE";

export interface Call extends Partial<Omit<Exchange, "method" | "path">> {
  query?: Query;
  json?: object;
}

/** The routes under one path of the API, such as those of a sandbox. */
export class Api {
  readonly transport: Transport;
  readonly path: string;
  /** Keeps the calls from reaching another sandbox that has taken the name. */
  readonly sandboxId: string | undefined;

  constructor(transport: Transport, path = "/v1", sandboxId?: string) {
    this.transport = transport;
    this.path = path;
    this.sandboxId = sandboxId;
  }

  under(path: string, sandboxId = this.sandboxId): Api {
    return new Api(this.transport, this.path + path, sandboxId);
  }

  retry(signal: AbortSignal | undefined): Retry {
    return new Retry(this.transport.retryFor, signal);
  }

  get<T>(path: string, call: Call = {}): Promise<T> {
    return this.repeat("GET", path, call);
  }

  /** Makes a change once, however many attempts it takes. */
  change<T = void>(method: Method, path: string, call: Call = {}): Promise<T> {
    return this.repeat(method, path, { ...call, headers: { "idempotency-key": randomUUID() } });
  }

  /** Makes a call that does no harm if it arrives twice. */
  repeat<T = void>(method: Method, path: string, call: Call = {}): Promise<T> {
    return this.retry(call.signal).until(() => this.once<T>(method, path, call));
  }

  /** One attempt, whose answer is JSON or nothing. */
  async once<T = void>(method: Method, path: string, call: Call): Promise<T> {
    const answer = await this.open(method, path, call);
    const text = await answer.text();
    return text === "" ? (undefined as T) : decodeJson<T>(text);
  }

  /** One attempt, whose answer is a stream. */
  async open(method: Method, path: string, { query, json, ...call }: Call): Promise<Answer> {
    const answer = await this.transport.send({
      ...call,
      method,
      path: this.path + path + encodeQuery(query),
      headers: this.#headers(call, json !== undefined),
      body: json === undefined ? call.body : encodeJson(json),
    });
    if (answer.status >= 300) {
      throw await this.#refusal(answer);
    }
    return answer;
  }

  error(problem: Problem, status?: number): BerthError {
    return errorFrom(problem, this.sandboxId !== undefined, status);
  }

  #headers(call: Call, isJson: boolean): OutgoingHttpHeaders {
    const headers = { ...call.headers };
    if (isJson) {
      headers["content-type"] = "application/json";
    } else if (call.body !== undefined) {
      headers["content-type"] ??= "application/octet-stream";
    }
    if (this.sandboxId !== undefined) {
      headers["berth-sandbox-id"] = this.sandboxId;
    }
    return headers;
  }

  async #refusal(answer: Answer): Promise<Error> {
    const text = await answer.text();
    if (answer.headers["content-type"]?.includes("json")) {
      const problem = decodeJson<Problem | null>(text);
      if (typeof problem?.code === "string" && typeof problem.cause === "string") {
        return this.error(problem, answer.status);
      }
    }
    const why = `the answer has status ${answer.status}, and says ${JSON.stringify(text.slice(0, 200))}`;
    return GATEWAY_STATUSES.includes(answer.status) ? new Cut(why) : protocolError(why, answer.status);
  }
}
