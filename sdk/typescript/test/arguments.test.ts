import assert from "node:assert/strict";
import { json } from "node:stream/consumers";
import { describe, test } from "node:test";
import { Client } from "berth-sandbox";
import { startMock } from "./mock.js";

describe("arguments", () => {
  test("a key is trimmed, and refused if it has a line end inside", async (t) => {
    const { client, requests } = await startMock(t, (_, response) => response.end("{}"), { apiKey: "\ufeffkey\r\n" });
    await client.info();
    assert.equal(requests[0]?.headers.authorization, "Bearer key");
    assert.throws(() => new Client({ apiKey: "a\nb" }), { code: "invalid_argument" });
  });

  test("a URL may end in /v1", async (t) => {
    const { client, requests } = await startMock(t, (_, response) => response.end("{}"));
    await client.info();
    for (const path of ["/v1", "/v1/", "/proxy/v1"]) {
      await new Client({ url: `http://${requests[0]?.headers.host}${path}` }).info();
    }
    assert.deepEqual(requests.map(({ url }) => url).slice(1), ["/v1/info", "/v1/info", "/proxy/v1/info"]);
  });

  test("a terminal is true or a size", async (t) => {
    const sizes: unknown[] = [];
    const { sandbox } = await startMock(t, async (request, response) => {
      sizes.push(((await json(request)) as { terminal?: unknown }).terminal);
      response.end('{"id": "p"}');
    });
    for (const terminal of [true, false, { rows: 1, columns: 2 }]) {
      await sandbox.spawn("sh", { terminal });
    }
    for (const terminal of [[24, 80], { rows: 24, cols: 80 }, "24x80", 0]) {
      await assert.rejects(sandbox.spawn("sh", { terminal: terminal as never }), /give { rows, columns }/);
    }
    assert.deepEqual(sizes, [{ rows: 24, columns: 80 }, undefined, { rows: 1, columns: 2 }]);
  });

  test("options that are no object are told how to be one", () => {
    assert.throws(() => new Client("unix:///none" as never), /write { name: value }, with any of url, apiKey/);
  });
});
