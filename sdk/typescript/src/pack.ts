/** Makes a tar archive of a local folder. It holds one file open at a time, and closes it if the reader leaves. */

import { createReadStream, type Stats } from "node:fs";
import { lstat, readdir, readlink } from "node:fs/promises";
import { join } from "node:path";
import { Header, type HeaderData, Pax } from "tar";
import { BerthError } from "./errors.js";
import { debug } from "./log.js";

const BLOCK_BYTES = 512;

/** The folder's contents, without owners. Links are not followed. */
export async function* pack(folder: string): AsyncGenerator<Buffer, void> {
  yield* packContents(folder, "");
  yield Buffer.alloc(2 * BLOCK_BYTES);
}

async function* packContents(folder: string, prefix: string): AsyncGenerator<Buffer, void> {
  for (const name of (await readdir(folder)).sort()) {
    const local = join(folder, name);
    const path = prefix + name;
    const stats = await lstat(local);
    if (stats.isDirectory()) {
      yield header(stats, { path: `${path}/`, type: "Directory" });
      yield* packContents(local, `${path}/`);
    } else if (stats.isSymbolicLink()) {
      yield header(stats, { path, type: "SymbolicLink", linkpath: await readlink(local) });
    } else if (stats.isFile()) {
      yield header(stats, { path, type: "File", size: stats.size });
      yield* content(local, stats.size);
    } else {
      debug("leaving out %s, which is no file, folder or link", local);
    }
  }
}

function header(stats: Stats, fields: HeaderData): Buffer {
  const block = Buffer.alloc(BLOCK_BYTES);
  const entry = new Header({ mode: stats.mode & 0o777, mtime: stats.mtime, uid: 0, gid: 0, size: 0, ...fields });
  const needsExtension = entry.encode(block);
  return needsExtension ? Buffer.concat([new Pax(fields).encode(), block]) : block;
}

async function* content(path: string, size: number): AsyncGenerator<Buffer, void> {
  if (size === 0) {
    return;
  }
  const file = createReadStream(path, { end: size - 1 });
  yield* file;
  if (file.bytesRead !== size) {
    throw new BerthError({ code: "copy_failed", cause: `${path} has shrunk while it was read` });
  }
  if (size % BLOCK_BYTES !== 0) {
    yield Buffer.alloc(BLOCK_BYTES - (size % BLOCK_BYTES));
  }
}
