import { once } from "node:events";
import { createServer, type IncomingMessage, type ServerResponse } from "node:http";
import type { AddressInfo } from "node:net";
import type { TestContext } from "node:test";
import { Client, type ClientOptions, Sandbox } from "berth-sandbox";

export type Handler = (request: IncomingMessage, response: ServerResponse) => unknown;

export interface Mock {
  client: Client;
  sandbox: Sandbox;
  /** Those that have reached the handler. */
  requests: IncomingMessage[];
}

/** A server for what the real one cannot be made to do. It has one sandbox, and leaves the rest to the handler. */
export async function startMock(t: TestContext, handler: Handler, options: ClientOptions = {}): Promise<Mock> {
  const requests: IncomingMessage[] = [];
  const server = createServer((request, response) => {
    if (request.method === "GET" && request.url === "/v1/sandboxes/mock") {
      response.end(JSON.stringify({ name: "mock", id: "its-id" }));
    } else {
      requests.push(request);
      handler(request, response);
    }
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  t.after(() => {
    server.close();
    server.closeAllConnections();
  });
  const client = new Client({ ...options, url: `http://127.0.0.1:${(server.address() as AddressInfo).port}` });
  return { client, sandbox: await Sandbox.connect("mock", { client }), requests };
}

export function frame(kind: number, payload: string): Buffer {
  const header = Buffer.from([kind, 0, 0, 0, 0]);
  header.writeUInt32BE(Buffer.byteLength(payload), 1);
  return Buffer.concat([header, Buffer.from(payload)]);
}

export function attached(stdout: number): Buffer {
  return frame(3, JSON.stringify({ event: "attached", stdout, stderr: 0, input: 0 }));
}

export const EXITED = frame(3, JSON.stringify({ event: "exited", exit_code: 0, timed_out: false, oom_killed: false }));
