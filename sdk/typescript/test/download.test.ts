import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { describe, type TestContext, test } from "node:test";
import { Header, type HeaderData } from "tar";
import { startMock } from "./mock.js";
import { newFolder } from "./support.js";

const TOP: HeaderData = { path: "top/", type: "Directory" };

function archiveOf(entries: HeaderData[]): Buffer {
  const blocks = entries.map((entry) => {
    const block = Buffer.alloc(512);
    new Header({ type: "File", mode: 0o644, size: 0, ...entry }).encode(block);
    return block;
  });
  return Buffer.concat([...blocks, Buffer.alloc(1024)]);
}

/** A destination, with a folder beside it that no download may touch. */
class Ground {
  readonly folder = newFolder();
  readonly destination = join(this.folder, "destination");
  readonly outside = join(this.folder, "outside");
  readonly precious = join(this.outside, "precious");

  constructor() {
    fs.mkdirSync(this.outside);
    fs.writeFileSync(this.precious, "untouched");
  }

  async download(t: TestContext, entries: HeaderData[]): Promise<void> {
    const { sandbox } = await startMock(t, (_, response) => response.end(archiveOf(entries)));
    try {
      await sandbox.files.download("/top", this.destination);
    } finally {
      assert.deepEqual(fs.readdirSync(this.folder).sort(), ["destination", "outside"]);
      assert.deepEqual(fs.readdirSync(this.outside), ["precious"]);
      assert.equal(fs.readFileSync(this.precious, "utf8"), "untouched");
      assert.equal(fs.statSync(this.precious).nlink, 1);
    }
  }
}

describe("a download from a hostile guest", () => {
  const door: HeaderData = { path: "top/door", type: "SymbolicLink", linkpath: "../outside" };
  const refused: Record<string, HeaderData[]> = {
    "a path that climbs": [TOP, { path: "top/../outside/new" }],
    "an absolute path": [TOP, { path: "/new" }],
    "a path through a link": [TOP, door, { path: "top/door/new" }],
    "a path through a top that is a link": [{ ...door, path: "top", linkpath: "outside" }, { path: "top/new" }],
    "a hard link that climbs": [TOP, { path: "top/twin", type: "Link", linkpath: "top/../outside/precious" }],
    "a hard link through a link": [TOP, door, { path: "top/twin", type: "Link", linkpath: "top/door/precious" }],
  };
  for (const [name, entries] of Object.entries(refused)) {
    test(`fails at ${name}`, async (t) => {
      await assert.rejects(new Ground().download(t, entries), { code: "copy_failed" });
    });
  }

  test("replaces the links of an earlier download, and does not follow them", async (t) => {
    const ground = new Ground();
    await ground.download(t, [TOP, door, { ...door, path: "top/file", linkpath: "../outside/precious" }]);
    await ground.download(t, [TOP, { ...TOP, path: "top/door/" }, { path: "top/door/new" }, { path: "top/file" }]);
    assert.ok(fs.lstatSync(join(ground.destination, "door")).isDirectory());
    assert.ok(fs.lstatSync(join(ground.destination, "file")).isFile());
  });

  test("leaves out set-id bits and devices", async (t) => {
    const ground = new Ground();
    await ground.download(t, [TOP, { path: "top/tool", mode: 0o6700 }, { path: "top/null", type: "CharacterDevice" }]);
    assert.deepEqual(fs.readdirSync(ground.destination), ["tool"]);
    assert.equal(fs.statSync(join(ground.destination, "tool")).mode & 0o7777, 0o700);
  });
});

describe("a download onto what is there", () => {
  const tops: Record<string, HeaderData> = {
    file: { path: "top" },
    folder: TOP,
    link: { path: "top", type: "SymbolicLink", linkpath: "outside/precious" },
  };
  for (const [present, first] of Object.entries(tops)) {
    test(`takes only a ${present} onto a ${present}`, async (t) => {
      const ground = new Ground();
      await ground.download(t, [first]);
      const before = fs.lstatSync(ground.destination);
      for (const other of Object.values(tops).filter((top) => top !== first)) {
        await assert.rejects(ground.download(t, [other]), { code: "wrong_file_type" });
        assert.deepEqual(fs.lstatSync(ground.destination), before);
      }
      await ground.download(t, [first]);
    });
  }
});
