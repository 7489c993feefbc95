import assert from "node:assert/strict";
import { spawnSync } from "node:child_process";
import * as fs from "node:fs";
import { join } from "node:path";
import { describe, test } from "node:test";
import { setTimeout as delay } from "node:timers/promises";
import { Client, ConnectionError, Sandbox } from "berth-sandbox";
import { attached, EXITED, frame, startMock } from "./mock.js";
import { newFolder, PACKAGE_FOLDER, start, startScript } from "./support.js";

describe("connections", () => {
  test("output resumes after a cut at each of its bytes", async (t) => {
    const text = "0123456789";
    const answerFrom = (offset: number) => Buffer.concat([attached(offset), frame(1, text.slice(offset)), EXITED]);
    let cutAt: number | undefined;
    const { sandbox, requests } = await startMock(t, (request, response) => {
      const answer = answerFrom(Number(/stdout=(\d+)/.exec(request.url ?? "")?.[1] ?? 0));
      if (cutAt === undefined) {
        response.end(answer);
      } else {
        response.write(answer.subarray(0, cutAt), () => response.destroy());
        cutAt = undefined;
      }
    });
    for (let byte = 1; byte < answerFrom(0).length; byte++) {
      cutAt = byte;
      assert.equal((await sandbox.run("anything", { id: "p" })).stdout, text);
      const arrived = Math.min(Math.max(byte - attached(0).length - 5, 0), text.length);
      const resumption = `/processes/p/output?stdout=${arrived}&stderr=0&follow=true`;
      assert.equal(requests.at(-1)?.url, `/v1/sandboxes/mock${byte < attached(0).length ? "/run" : resumption}`);
    }
  });

  test("input goes on if its own cut request takes over, and fails if another writer does", async (t) => {
    const answers = [0, "cut", 0, "busy", 1, 3, 3, "busy"];
    const { sandbox } = await startMock(t, (_, response) => {
      const answer = answers.shift();
      if (answer === "cut") {
        response.destroy();
      } else if (answer === "busy") {
        response.writeHead(409, { "content-type": "application/json" }).end('{"code": "input_busy", "cause": "busy"}');
      } else {
        response.end(JSON.stringify({ offset: answer }));
      }
    });
    const cat = sandbox.process("cat");
    await cat.write("abc");
    await assert.rejects(cat.write("d"), { code: "input_busy" });
    assert.deepEqual(answers, []);
  });

  test("a silent server is left", async (t) => {
    const answers = [Buffer.concat([attached(0), frame(1, "a")]), Buffer.concat([attached(1), frame(1, "b"), EXITED])];
    const { sandbox } = await startMock(t, (_, response) => response.write(answers.shift()), { silence: 1 });
    assert.equal((await sandbox.run("anything")).stdout, "ab");
  });

  test("a slow consumer is no silent server", async (t) => {
    let finish = () => {};
    const { sandbox, requests } = await startMock(
      t,
      (_, response) => {
        response.write(Buffer.concat([attached(0), frame(1, "a")]));
        finish = () => response.end(EXITED);
      },
      { silence: 1 },
    );
    await sandbox.run("anything", { onStdout: () => delay(1500).then(finish) });
    assert.equal(requests.length, 1);
  });

  test("a change keeps its key across attempts, backs off, and gives up", async (t) => {
    const { sandbox, requests } = await startMock(t, (_, response) => response.destroy(), { retryFor: 1 });
    await assert.rejects(sandbox.pause(), ConnectionError);
    assert.ok(requests.length >= 2 && requests.length <= 10, `${requests.length} attempts`);
    const keys = new Set(requests.map((request) => request.headers["idempotency-key"]));
    assert.ok(keys.size === 1 && !keys.has(undefined));
    assert.ok(requests.every((request) => request.headers["berth-sandbox-id"] === "its-id"));
  });

  test("a server that was never reachable is not waited for", async () => {
    const client = new Client({ url: `unix://${newFolder()}/absent.sock`, retryFor: Infinity });
    await assert.rejects(client.info(), { name: "ConnectionError", code: "no_connection", message: /absent.sock/ });
  });

  test("a pull tells of its progress, and is repeated if it ends early", async (t) => {
    const progress = '{"event": "progress", "stage": "fetching", "done": 1, "total": 2}\n';
    const answers = [progress, `${progress}{"event": "pulled", "image": {"name": "x", "size_bytes": 2}}\n`];
    const { client } = await startMock(t, (_, response) => response.end(answers.shift()));
    const seen: number[] = [];
    const image = await client.images.pull("x", { onProgress: ({ done }) => seen.push(done) });
    assert.deepEqual([image, seen], [{ name: "x", sizeBytes: 2 }, [1, 1]]);
  });

  test("an error has the server's code, cause, remedy and status", async (t) => {
    const problem = { code: "paused", cause: "it is paused", remedy: "resume it" };
    const { sandbox } = await startMock(t, (_, response) => {
      response.writeHead(409, { "content-type": "application/json" }).end(JSON.stringify(problem));
    });
    await assert.rejects(sandbox.run("true"), { ...problem, status: 409, message: "it is paused; resume it" });
  });

  test("what cannot be meant is refused before anything is sent", async (t) => {
    const { client, sandbox, requests } = await startMock(t, (_, response) => response.end());
    const refusal = { code: "invalid_argument" };
    await assert.rejects(Sandbox.create("builtin", { client, network: "none" } as object), refusal);
    await assert.rejects(Sandbox.create("builtin", { client, ttl: Number.NaN }), refusal);
    await assert.rejects(sandbox.run("true", { timeoutMs: 5 } as object), refusal);
    await assert.rejects(sandbox.run("true", { stdin: true } as object), refusal);
    await assert.rejects(sandbox.files.remove("/a", { recurse: true } as object), refusal);
    assert.throws(() => new Client({ url: "localhost:80" }), { code: "invalid_setting" });
    assert.equal(requests.length, 0);
  });
});

describe("the package", () => {
  const printFailure = "await new Client().info().catch((error) => console.log(error.name, error.message));";

  /** A copy that has no bundle, whatever the original has. */
  function copyPackage(): string {
    const copy = newFolder();
    fs.cpSync(join(PACKAGE_FOLDER, "dist"), join(copy, "dist"), { recursive: true });
    fs.cpSync(join(PACKAGE_FOLDER, "package.json"), join(copy, "package.json"));
    return copy;
  }

  test("a server that does not start is quoted", async () => {
    const path = join(newFolder(), "berth");
    fs.writeFileSync(path, "#!/bin/sh\necho it is broken >&2\nexit 9", { mode: 0o755 });
    const script = startScript(printFailure, { BERTH_PROGRAM: path });
    assert.match(await script.nextLine(), /^ConnectionError .* status 9: it is broken/);
  });

  test("its own command on PATH is no program, and the error names the remedy", async () => {
    const copy = copyPackage();
    fs.chmodSync(join(copy, "dist/bin.js"), 0o755);
    fs.symlinkSync("dist/bin.js", join(copy, "berth"));
    fs.writeFileSync(join(copy, "script.js"), `import { Client } from "berth-sandbox";\n${printFailure}`);
    const script = start(process.execPath, [join(copy, "script.js")], { BERTH_PROGRAM: "", PATH: copy });
    assert.match(await script.nextLine(), /^ConnectionError .* none is on PATH; set BERTH_URL/);
  });

  test("its command runs the bundled program, or says that there is none", () => {
    const copy = copyPackage();
    const runCommand = () => spawnSync(process.execPath, [join(copy, "dist/bin.js"), "a b"], { encoding: "utf8" });
    const without = runCommand();
    assert.equal(without.status, 125);
    assert.match(without.stderr, /has no berth program/);
    fs.mkdirSync(join(copy, "bundle/bin"), { recursive: true });
    fs.writeFileSync(join(copy, "bundle/bin/berth"), '#!/bin/sh\necho "$1"\nexit 7', { mode: 0o755 });
    const bundled = runCommand();
    assert.deepEqual([bundled.status, bundled.stdout], [7, "a b\n"]);
  });

  test("it can be required wherever Node can require a module", async () => {
    const source = `try { console.log(typeof require("berth-sandbox").Sandbox) } catch (e) { console.log(e.code) }`;
    const script = start(process.execPath, ["--eval", source]);
    assert.equal(await script.nextLine(), "require_module" in process.features ? "function" : "ERR_REQUIRE_ESM");
  });
});
