import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import * as fs from "node:fs";
import { join } from "node:path";
import { after, before, describe, test } from "node:test";
import { FileNotFoundError, type Files, Sandbox } from "berth-sandbox";
import { digest, MIB, newFolder, program } from "./support.js";

describe("files", () => {
  let sandbox: Sandbox;
  let files: Files;
  before(async () => {
    program();
    sandbox = await Sandbox.create("builtin");
    files = sandbox.files;
  });
  after(() => sandbox.remove());

  test("a file is written with its parents, and read whole or in part", async () => {
    const path = "/new/a b+c&d%é?.txt";
    const entry = await files.write(path, "héllo", { mode: 0o640 });
    assert.deepEqual([entry.path, entry.type, entry.size, entry.mode], [path, "file", 6, 0o640]);
    assert.deepEqual(await files.stat(path), entry);
    assert.equal(await files.readText(path), "héllo");
    assert.deepEqual(await files.read(path, { offset: 3, length: 2 }), Buffer.from("ll"));
    await files.write(path, "");
    assert.equal(await files.readText(path), "");
  });

  test("parts are written even if their source reuses its buffer, and not at all if it fails", async () => {
    const content = randomBytes(2 * MIB);
    function* parts() {
      const buffer = Buffer.alloc(4096);
      for (let offset = 0; offset < content.length; offset += buffer.length) {
        content.copy(buffer, 0, offset);
        yield buffer;
      }
    }
    function* failing() {
      yield "a start";
      throw new Error("the source broke");
    }
    await files.write("/parts", parts());
    await assert.rejects(files.write("/parts", failing()), { message: "the source broke" });
    assert.equal(digest(await files.read("/parts")), digest(content));
  });

  test("a missing file has its own error", async () => {
    await assert.rejects(files.read("/missing"), FileNotFoundError);
    await assert.rejects(files.download("/missing", newFolder()), FileNotFoundError);
    assert.equal(await files.exists("/missing"), false);
    assert.equal(await files.exists("/bin/sh/below"), false);
    assert.equal(await files.exists("/bin/sh"), true);
  });

  test("a refusal arrives even though much of the body is still to be sent", async () => {
    await assert.rejects(files.write("/denied", Buffer.alloc(32 * MIB), { user: "1234" }), { code: "file_denied" });
  });

  test("folders are made, listed, moved and removed", async () => {
    assert.equal((await files.makeFolder("/top/inner")).type, "folder");
    await files.write("/top/file", "x");
    await files.move("/top/file", "/top/inner/moved");
    const entries = await files.list("/top", { depth: 2 });
    assert.deepEqual(
      entries.map((entry) => entry.path),
      ["/top/inner", "/top/inner/moved"],
    );
    await assert.rejects(files.remove("/top"), { code: "folder_not_empty" });
    await files.remove("/top", { recursive: true });
    assert.equal(await files.exists("/top"), false);
  });

  test("a watch tells of changes", async () => {
    await files.makeFolder("/watched/inner");
    const events = files.watch("/watched", { recursive: true });
    assert.deepEqual((await events.next()).value, { event: "watching" });
    await sandbox.run("mkdir /watched/inner/new");
    assert.deepEqual((await events.next()).value, { event: "created", path: "inner/new" });
    await events.return();
  });

  test("a tree goes up and comes down with its modes, links and long names", async () => {
    const source = newFolder();
    const longName = join("é".repeat(90), "n".repeat(200));
    const content = randomBytes(300_001);
    fs.mkdirSync(join(source, "é".repeat(90)));
    fs.mkdirSync(join(source, "empty"));
    fs.writeFileSync(join(source, longName), content);
    fs.writeFileSync(join(source, "tool"), "#!/bin/sh\necho works", { mode: 0o755 });
    fs.symlinkSync(`/${longName}`, join(source, "link"));
    await files.upload(source, "/tree");
    assert.equal((await sandbox.run("/tree/tool && ln /tree/tool /tree/twin")).stdout, "works\n");

    const copy = join(newFolder(), "parent", "copy");
    await files.download("/tree", copy);
    await files.download("/tree", copy);
    assert.deepEqual(fs.readdirSync(copy).sort(), ["empty", "link", "tool", "twin", "é".repeat(90)]);
    assert.equal(digest(fs.readFileSync(join(copy, longName))), digest(content));
    assert.equal(fs.readlinkSync(join(copy, "link")), `/${longName}`);
    assert.equal(fs.readFileSync(join(copy, "twin"), "utf8"), "#!/bin/sh\necho works");
    assert.ok(fs.statSync(join(copy, "tool")).mode & 0o100);
  });

  test("a single file goes up and comes down under other names", async () => {
    const folder = newFolder();
    fs.writeFileSync(join(folder, "before"), "one file");
    await files.upload(join(folder, "before"), "/single");
    await files.download("/single", join(folder, "after"));
    assert.equal(fs.readFileSync(join(folder, "after"), "utf8"), "one file");
  });
});
