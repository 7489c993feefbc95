import assert from "node:assert/strict";
import { createHash, randomBytes } from "node:crypto";
import { after, before, describe, test } from "node:test";
import { AuthenticationError, Client, LimitError, NotAllowedError, Sandbox } from "berth-sandbox";
import { CuttingProxy } from "./proxy.js";
import { collect, digest, KEY, MIB, newFolder, type Server, startServer } from "./support.js";

const SEED = 20240229;
const LOAD = process.env.BERTH_SOAK ? { cuts: 1000, bytes: 64 * MIB } : { cuts: 100, bytes: 6 * MIB };

describe("a server over TCP, behind a proxy that cuts", () => {
  let server: Server;
  let proxy: CuttingProxy;
  let sandbox: Sandbox;
  before(async () => {
    server = await startServer();
    proxy = new CuttingProxy(server.url, SEED);
    const client = new Client({ url: await proxy.listen(), apiKey: KEY });
    sandbox = await Sandbox.create("builtin", { client, lease: 120 });
  });
  after(async () => {
    try {
      proxy.longestLife = Infinity;
      await sandbox.remove();
    } finally {
      proxy.close();
      await server.kill();
    }
  });

  async function restartServer(): Promise<void> {
    await server.kill();
    server = await startServer();
    proxy.target = server.url;
  }

  function cutWithin(bytes: number): void {
    proxy.longestLife = bytes;
    proxy.cuts = 0;
  }

  test("every byte arrives once each way, through the cuts and a restart, and the command runs once", async (t) => {
    cutWithin((3 * LOAD.bytes) / LOAD.cuts);
    const stdin = randomBytes(LOAD.bytes);
    const received = createHash("sha256");
    let count = 0;
    let restart: Promise<void> | undefined;
    const onStdout = (data: Buffer) => {
      received.update(data);
      count += data.length;
      if (count > LOAD.bytes / 2) {
        restart ??= restartServer();
      }
    };
    const startedAt = performance.now();
    const result = await sandbox.run("echo ran >>/marker; echo begin >&2; cat; echo end >&2", { stdin, onStdout });
    await restart;
    t.diagnostic(`${count} bytes each way, ${proxy.cuts} cuts, ${Math.round(performance.now() - startedAt)} ms`);
    assert.deepEqual([result.exitCode, result.stderr, count], [0, "begin\nend\n", LOAD.bytes]);
    assert.equal(received.digest("hex"), digest(stdin));
    assert.ok(proxy.cuts >= LOAD.cuts, `only ${proxy.cuts} cuts`);
    assert.equal(await sandbox.files.readText("/marker"), "ran\n");
  });

  test("connections that carry under 4 KiB are enough for a process and for reading a file", async () => {
    cutWithin(4096);
    const content = randomBytes(32 * 1024);
    const tee = await sandbox.spawn(["tee", "/copy"], { stdin: true });
    await tee.write(content);
    await tee.closeInput();
    const output = await collect(tee.output());
    assert.equal(digest(Buffer.concat(output.map((chunk) => chunk.data))), digest(content));
    assert.equal((await tee.wait()).exitCode, 0);
    assert.equal(digest(await sandbox.files.read("/copy")), digest(content));
    assert.ok(proxy.cuts >= 24, `only ${proxy.cuts} cuts`);
  });

  test("changes whose request or answer is cut are made once", async () => {
    cutWithin(1500);
    await sandbox.files.write("/step0", ["in ", "parts"].values());
    for (let step = 0; step < 15; step++) {
      await sandbox.files.move(`/step${step}`, `/step${step + 1}`);
    }
    assert.equal(await sandbox.files.readText("/step15"), "in parts");
    assert.ok(proxy.cuts >= 5, `only ${proxy.cuts} cuts`);
  });

  test("a read does not resume in a file that has changed", async () => {
    cutWithin(Infinity);
    await sandbox.files.write("/changing", Buffer.alloc(MIB));
    cutWithin(64 * 1024);
    const chunks = sandbox.files.readChunks("/changing");
    await chunks.next();
    await sandbox.files.write("/changing", "other");
    await assert.rejects(collect(chunks), { code: "file_changed" });
  });

  test("after a cut a watch says that it may have missed changes, and events go on without a repeat", async () => {
    cutWithin(Infinity);
    await sandbox.files.makeFolder("/watched");
    const changes = sandbox.files.watch("/watched");
    assert.deepEqual((await changes.next()).value, { event: "watching" });
    const seen: string[] = [];
    for await (const event of sandbox.events({ follow: true })) {
      seen.push(JSON.stringify(event));
      if (seen.length === 3) {
        proxy.cutAll();
        await sandbox.run("true", { id: "last" });
      }
      if (event.event === "process_ended" && event.id === "last") {
        break;
      }
    }
    const all = (await collect(sandbox.events())).map((event) => JSON.stringify(event));
    assert.deepEqual(seen, all.slice(0, seen.length));
    assert.deepEqual((await changes.next()).value, { event: "overflow" });
    await changes.return();
  });

  test("a wrong key, a host folder and a cap each have their error", async (t) => {
    const capped = await startServer("--max-sandboxes", "1");
    t.after(() => capped.kill());
    await assert.rejects(new Client({ url: capped.url, apiKey: "wrong" }).info(), AuthenticationError);
    const client = new Client({ url: server.url, apiKey: KEY });
    const mounts = [{ type: "bind" as const, source: newFolder(), target: "/host" }];
    await assert.rejects(Sandbox.create("builtin", { client, mounts }), NotAllowedError);
    const cappedClient = new Client({ url: capped.url, apiKey: KEY });
    await assert.rejects(Sandbox.create("builtin", { client: cappedClient }), LimitError);
  });
});
