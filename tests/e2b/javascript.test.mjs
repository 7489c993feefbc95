// E2B's JavaScript SDKs. `test_interpreter.py` runs this, and names a sandbox that has the interpreter.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { test } from "node:test";
import { Sandbox as Interpreter } from "@e2b/code-interpreter";
import { CommandExitError, Sandbox } from "e2b";

test("a sandbox runs commands, and keeps and watches files", async () => {
  const sandbox = await Sandbox.create({ metadata: { from: "node & co" } });
  const listed = await Sandbox.list({ query: { metadata: { from: "node & co" } } }).nextItems();
  assert.deepEqual(
    listed.map((info) => info.sandboxId),
    [sandbox.sandboxId],
  );
  await assert.rejects(sandbox.commands.run("exit 3"), CommandExitError);

  let report;
  const change = new Promise((resolve) => {
    report = resolve;
  });
  const watch = await sandbox.files.watchDir("/home/user", report);
  await sandbox.files.write("a.txt", "text", { metadata: { by: "node" } });
  assert.equal((await change).name, "a.txt");
  await watch.stop();
  assert.deepEqual((await sandbox.files.getInfo("a.txt")).metadata, { by: "node" });
  assert.equal(await (await fetch(await sandbox.downloadUrl("a.txt"))).text(), "text");

  const handle = await sandbox.commands.run("cat a.txt -", { background: true, stdin: true });
  await sandbox.commands.sendStdin(handle.pid, "!");
  await sandbox.commands.closeStdin(handle.pid);
  assert.equal((await handle.wait()).stdout, "text!");
  await sandbox.kill();
  assert.equal(await sandbox.isRunning(), false);
});

test("the interpreter runs code, and has contexts", async () => {
  const sandbox = await Interpreter.connect(process.env.INTERPRETER);
  assert.equal((await sandbox.runCode("6 * 7")).text, "42");
  const context = await sandbox.createCodeContext({ cwd: "/tmp" });
  assert.equal(context.cwd, "/tmp");
  await sandbox.removeCodeContext(context);
});

test("the SDK works by domain and proxy alone", () => {
  const { E2B_API_URL: proxy, E2B_SANDBOX_URL: _, ...env } = process.env;
  const script = `import { Sandbox } from "@e2b/code-interpreter";
    const sandbox = await Sandbox.connect(process.env.INTERPRETER, { proxy: ${JSON.stringify(proxy)} });
    process.stdout.write((await sandbox.commands.run("sudo id -un")).stdout);`;
  const options = { env, cwd: new URL(".", import.meta.url), encoding: "utf8" };
  assert.equal(execFileSync(process.execPath, ["--input-type=module", "-e", script], options), "root\n");
});
