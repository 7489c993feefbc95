import assert from "node:assert/strict";
import { after, before, describe, test } from "node:test";
import { Client, Sandbox, SandboxLostError, SandboxNotFoundError } from "berth-sandbox";
import { berth, collect, newName, program, readUntil } from "./support.js";

describe("sandboxes", () => {
  const client = new Client();
  const tag = newName();
  let sandbox: Sandbox;
  before(async () => {
    program();
    await client.volumes.create(tag, { size: "32M" });
    sandbox = await Sandbox.create("builtin", { client, ttl: 3600, labels: { test_tag: tag } });
  });
  after(async () => {
    await sandbox.remove();
    await client.volumes.remove(tag);
  });

  test("it is found by name and by label, and disposing of a second handle removes nothing", async () => {
    {
      await using second = await Sandbox.connect(sandbox.name, { client });
      assert.equal(second.id, sandbox.id);
    }
    const found = await Sandbox.list({ client, labels: { test_tag: tag } });
    assert.deepEqual(
      found.map((info) => [info.name, info.state, info.ttlSeconds, info.labels]),
      [[sandbox.name, "running", 3600, { test_tag: tag }]],
    );
    assert.deepEqual(await Sandbox.list({ client, labels: { test_tag: "other" } }), []);
    await assert.rejects(Sandbox.connect(newName(), { client }), SandboxNotFoundError);
  });

  test("it is updated, paused and looked at", async () => {
    const updated = await sandbox.update({ ttl: null, labels: { addedLater: "yes" }, removeLabels: ["test_tag"] });
    assert.deepEqual([updated.ttlSeconds, updated.labels], [null, { addedLater: "yes" }]);
    assert.equal((await sandbox.pause()).state, "paused");
    assert.equal((await sandbox.resume()).state, "running");
    await sandbox.run("true", { id: "seen" });
    assert.ok((await sandbox.stats()).hostDiskBytes > 0);
    assert.ok((await sandbox.channels({ all: true })).some((channel) => channel.process === "seen"));
    assert.ok((await collect(sandbox.events())).some((event) => event.event === "sandbox" && event.state === "paused"));
  });

  test("a volume is listed, and a commit is an image", async () => {
    assert.equal((await client.volumes.get(tag)).sizeBytes, 32 * 1024 * 1024);
    assert.ok((await client.volumes.list()).some((volume) => volume.name === tag));
    const image = await sandbox.commit(tag, { changes: ["ENV A=b"] });
    const isListed = async () => (await client.images.list()).some(({ name }) => name === image.name);
    assert.equal(await isListed(), true);
    await client.images.remove(image.name);
    assert.equal(await isListed(), false);
  });

  test("memory is forked and suspended on KVM, and that is refused elsewhere", async () => {
    const { engine } = await sandbox.info();
    assert.equal(engine, process.env.BERTH_ENGINE ?? engine);
    if (engine !== "kvm") {
      await assert.rejects(sandbox.fork(), { code: "unsupported" });
      await assert.rejects(sandbox.suspend(), { code: "unsupported" });
      return;
    }
    await sandbox.run("mkdir /memory && mount -t tmpfs tmpfs /memory && echo kept >/memory/note");
    await using copy = await sandbox.fork();
    assert.equal(await copy.files.readText("/memory/note"), "kept\n");
    assert.equal((await sandbox.suspend()).suspended, true);
    await sandbox.resume();
    assert.equal(await sandbox.files.readText("/memory/note"), "kept\n");
  });

  test("a disk is forked and restored, and a handle does not reach the next sandbox of its name", async () => {
    const name = newName();
    await sandbox.files.write("/note", "from the original");
    let stale: Sandbox;
    {
      await using copy = await sandbox.fork({ name, diskOnly: true });
      assert.equal(await copy.files.readText("/note"), "from the original");
      stale = copy;
    }
    await assert.rejects(Sandbox.connect(name, { client }), SandboxNotFoundError);

    await sandbox.snapshot(tag, { diskOnly: true });
    try {
      assert.ok((await client.snapshots.list()).some((snapshot) => snapshot.name === tag && snapshot.diskOnly));
      await using restored = await Sandbox.restore(tag, { client, name });
      await assert.rejects(stale.run("true"), SandboxLostError);
      await stale.remove();
      assert.equal(await restored.files.readText("/note"), "from the original");
    } finally {
      await client.snapshots.remove(tag);
    }
  });

  test("a stop and a crash each make it lost", async () => {
    assert.equal((await sandbox.stop({ grace: 1 })).state, "stopped");
    await assert.rejects(sandbox.run("true"), SandboxLostError);
    assert.equal((await sandbox.start()).state, "running");

    const bystander = await sandbox.spawn("echo ready; sleep 1000");
    await readUntil(bystander.output(), "ready");
    const vmm = JSON.parse(berth("inspect", "--json", sandbox.name)).vmm_pid;
    const onStdout = () => process.kill(vmm, "SIGKILL");
    await assert.rejects(sandbox.run("echo; sleep 1000", { onStdout }), SandboxLostError);
    await assert.rejects(bystander.wait(), SandboxLostError);
    await assert.rejects(collect(bystander.output()), SandboxLostError);
  });
});
