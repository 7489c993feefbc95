import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { createReadStream } from "node:fs";
import { join } from "node:path";
import { PassThrough } from "node:stream";
import { after, before, describe, test } from "node:test";
import { CommandNotFoundError, OutputGoneError, Sandbox, WaitTimeoutError } from "berth-sandbox";
import { collect, digest, MIB, newFolder, program, readUntil, startScript, textOf } from "./support.js";

describe("commands", () => {
  let sandbox: Sandbox;
  before(async () => {
    program();
    sandbox = await Sandbox.create("builtin", { memory: "128M", keepOutput: "1M", env: { from_sandbox: "a" } });
  });
  after(() => sandbox.remove());

  async function stateOf(word: string): Promise<string | undefined> {
    return (await sandbox.processes()).find((process) => process.command.join(" ").includes(word))?.state;
  }

  test("a result has the text, the bytes and the status", async () => {
    const result = await sandbox.run("printf 'é\\377'; echo oops >&2; exit 3");
    assert.deepEqual(result, {
      exitCode: 3,
      signal: null,
      timedOut: false,
      oomKilled: false,
      stdout: "é\ufffd",
      stderr: "oops\n",
      stdoutBytes: Buffer.from([0xc3, 0xa9, 0xff]),
      stderrBytes: Buffer.from("oops\n"),
    });
  });

  test("words reach no shell, and the names of variables stay as they are", async () => {
    assert.equal((await sandbox.run(["echo", "$HOME *"])).stdout, "$HOME *\n");
    const options = { env: { camelCase: "b" }, workdir: "/tmp", user: "1234" };
    const result = await sandbox.run("echo $from_sandbox $camelCase $PWD $(id -u)", options);
    assert.equal(result.stdout, "a b /tmp 1234\n");
  });

  test("a signal, a timeout and a kill for memory each show", async () => {
    const signalled = await sandbox.run("kill -TERM $$");
    assert.deepEqual([signalled.exitCode, signalled.signal, signalled.timedOut], [143, 15, false]);
    const late = await sandbox.run("sleep 1000", { timeout: 0.3 });
    assert.deepEqual([late.exitCode, late.timedOut, late.oomKilled], [124, true, false]);
    const greedy = await sandbox.run(["dd", "if=/dev/zero", "of=/dev/null", "bs=100M", "count=1"]);
    assert.deepEqual([greedy.exitCode, greedy.timedOut, greedy.oomKilled], [137, false, true]);
  });

  test("a missing command has its own error", async () => {
    await assert.rejects(sandbox.run(["no-such-command"]), CommandNotFoundError);
    await assert.rejects(sandbox.spawn(["no-such-command"]), CommandNotFoundError);
  });

  test("input is text, bytes or parts, and absent by default", async () => {
    assert.equal((await sandbox.run("cat")).stdout, "");
    assert.equal((await sandbox.run("cat", { stdin: "" })).stdout, "");
    assert.equal((await sandbox.run("cat", { stdin: ["a", "", Buffer.from("b")] })).stdout, "ab");
    const stdin = randomBytes(5 * MIB);
    assert.equal(digest((await sandbox.run("cat", { stdin })).stdoutBytes), digest(stdin));
  });

  test("input can answer output, which a callback takes in place of the result", async () => {
    const stdin = new PassThrough();
    const onStdout = (data: Buffer) => stdin.end(data);
    const result = await sandbox.run("echo question; cat >&2", { stdin, onStdout });
    assert.deepEqual([result.stdout, result.stderr], ["", "question\n"]);
  });

  test("a command need not read all of its input", async () => {
    function* endless() {
      while (true) {
        yield "y\n".repeat(1000);
      }
    }
    assert.equal((await sandbox.run("head -n 1", { stdin: endless() })).stdout, "y\n");
    const silent = new PassThrough();
    assert.equal((await sandbox.run("true", { stdin: silent })).exitCode, 0);
  });

  test("a failure of the input, or an abort, ends the call and kills the command", async () => {
    const stdin = createReadStream(join(newFolder(), "missing"));
    await assert.rejects(sandbox.run("cat # unfed", { stdin }), { code: "ENOENT" });
    assert.equal(await stateOf("unfed"), "exited");

    const controller = new AbortController();
    const options = { signal: controller.signal, onStdout: () => controller.abort(new Error("enough")) };
    await assert.rejects(sandbox.run("echo; sleep 1000 # aborted", options), { message: "enough" });
    assert.equal(await stateOf("aborted"), "exited");
  });

  test("one id starts one process", async () => {
    const command = "echo ran >>/tmp/once; cat /tmp/once";
    await sandbox.spawn(command, { id: "once" });
    await sandbox.spawn(command, { id: "once" });
    assert.equal((await sandbox.run(command, { id: "once" })).stdout, "ran\n");
    await assert.rejects(sandbox.spawn("true", { id: "once" }), { code: "id_taken" });
    await sandbox.process("once").remove();
    assert.equal((await sandbox.run(command, { id: "once" })).stdout, "ran\nran\n");
  });

  test("writes of several handles arrive in order, and output is read from any offset", async () => {
    const cat = await sandbox.spawn("cat", { stdin: true });
    await Promise.all([cat.write("a"), cat.write("b")]);
    await sandbox.process(cat.id).write("c");
    await cat.write("d");
    await readUntil(cat.output(), "abcd");
    assert.equal(await textOf(cat.output({ follow: false })), "abcd");
    await cat.closeInput();
    assert.equal((await cat.wait()).exitCode, 0);
    const last = await collect(cat.output({ stdout: 3 }));
    assert.deepEqual(last, [{ stream: "stdout", offset: 3, data: Buffer.from("d") }]);
    assert.equal((await cat.info()).stdoutBytes, 4);
    await assert.rejects(cat.write("e"), { code: "input_closed" });
  });

  test("a wait that gives up leaves the process running", async () => {
    const sleeper = await sandbox.spawn(["sleep", "1000"]);
    await assert.rejects(sleeper.wait({ timeout: 0.2 }), WaitTimeoutError);
    await assert.rejects(sleeper.wait({ signal: AbortSignal.timeout(50) }), { name: "TimeoutError" });
    await sleeper.signal("USR1");
    assert.deepEqual(await sleeper.wait(), { exitCode: 138, signal: 10, timedOut: false, oomKilled: false });
    await sleeper.kill();
  });

  test("a terminal has a size, which can change", async () => {
    const terminal = { rows: 24, columns: 80 };
    const shell = await sandbox.spawn("stty size; read line; stty size", { stdin: true, terminal });
    await readUntil(shell.output(), "24 80");
    await shell.resize({ rows: 50, columns: 132 });
    await shell.write("\n");
    assert.match(await textOf(shell.output()), /50 132\r\n$/);
  });

  test("a second script attaches to this one's process, and an iterator that it abandons lets it end", async () => {
    const talker = await sandbox.spawn("echo first; cat", { id: "talker", stdin: true });
    const script = startScript(`
      const talker = (await Sandbox.connect("${sandbox.name}")).process("talker");
      process.stdout.write((await talker.output().next()).value.data);
      await talker.write("second");
    `);
    assert.equal(await script.nextLine(), "first");
    assert.equal(await script.ended, 0);
    await talker.closeInput();
    assert.equal(await textOf(talker.output()), "first\nsecond");
  });

  test("each direction of a tunnel ends by itself", async () => {
    await assert.rejects(sandbox.tunnel(7001), { code: "connection_refused" });
    const listener = await sandbox.spawn("nc -l -p 7000 -e wc -c");
    await sandbox.run("until netstat -ltn | grep -q :7000; do sleep 0.1; done");
    const socket = await sandbox.tunnel(7000);
    socket.end("12345");
    assert.equal(Buffer.concat(await collect(socket)).toString(), "5\n");
    assert.equal((await listener.wait()).exitCode, 0);
  });

  test("output that is no longer kept has its own error, and the rest can be read", async () => {
    const flood = await sandbox.spawn(["dd", "if=/dev/zero", "bs=1M", "count=10", "status=none"]);
    await flood.wait();
    await assert.rejects(collect(flood.output()), OutputGoneError);
    const rest = await collect(flood.output({ oldest: true }));
    const start = rest[0]?.offset ?? 0;
    assert.ok(start > 0);
    assert.equal(start + Buffer.concat(rest.map((chunk) => chunk.data)).length, 10 * MIB);
  });
});
