import assert from "node:assert/strict";
import { describe, type TestContext, test } from "node:test";
import { Sandbox } from "berth-sandbox";
import { type Child, eventually, newName, program, serversOf, startScript } from "./support.js";

/** Longer than the default lease of a local sandbox. */
const PAST_THE_LEASE_SECONDS = 15;

async function isThere(name: string): Promise<boolean> {
  return (await Sandbox.list()).some((info) => info.name === name);
}

/** Starts a script in which `name` is a name for its sandbox. Neither outlasts the test. */
function scriptWithSandbox(t: TestContext, source: string): [Child, string] {
  program();
  const name = newName();
  const script = startScript(`const name = "${name}";\n${source}`);
  t.after(async () => {
    await script.kill();
    if (await isThere(name)) {
      await (await Sandbox.connect(name)).remove();
    }
  });
  return [script, name];
}

function killServerOf(script: Child): void {
  const [server, ...others] = serversOf(script.process.pid);
  assert.ok(server !== undefined && others.length === 0);
  process.kill(server, "SIGKILL");
}

describe("leases", () => {
  test("a sandbox survives its server's death under a blocked event loop, but not its script's", async (t) => {
    const [script, name] = scriptWithSandbox(
      t,
      `import { execSync } from "node:child_process";
      const sandbox = await Sandbox.create("builtin", { name });
      execSync("echo blocked; read line; sleep ${PAST_THE_LEASE_SECONDS}", { stdio: "inherit" });
      process.stdout.write((await sandbox.run("echo alive")).stdout);
      await sandbox.run("sleep 10000");`,
    );
    assert.equal(await script.nextLine(), "blocked");
    killServerOf(script);
    script.process.stdin?.write("\n");
    assert.equal(await script.nextLine(), "alive");

    await script.kill();
    const killedAt = performance.now();
    await eventually("the sandbox is gone", async () => !(await isThere(name)));
    t.diagnostic(`gone ${Math.round(performance.now() - killedAt)} ms after its script was killed`);
    await eventually("the script's servers are gone", () => serversOf(script.process.pid).length === 0);
  });

  test("a finished script ends, and only the sandboxes that it keeps outlive it", async (t) => {
    const tag = newName();
    t.after(async () => {
      for (const info of await Sandbox.list({ labels: { tag } })) {
        await (await Sandbox.connect(info.name)).remove();
      }
    });
    // The leases of the kept ones would run out before that of the last.
    const [script, name] = scriptWithSandbox(
      t,
      `const labels = { tag: "${tag}" };
      const byOption = await Sandbox.create("builtin", { labels, keep: true });
      const byCall = await Sandbox.create("builtin", { labels });
      await byCall.keep();
      await byOption[Symbol.asyncDispose]();
      await byCall[Symbol.asyncDispose]();
      await Sandbox.create("builtin", { name });`,
    );
    assert.equal(await script.ended, 0);
    await eventually("the sandbox is gone", async () => !(await isThere(name)));
    const kept = await Sandbox.list({ labels: { tag } });
    assert.deepEqual(
      kept.map((info) => info.state),
      ["running", "running"],
    );
  });
});
