import { randomUUID } from "node:crypto";
import { type FileHandle, open, unlink, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { batchesOf, type Parts } from "./data.js";

const READ_BYTES = 256 * 1024;

/** Gathers parts that come only once in a nameless file, so that `use` can send them as often as it must. */
export async function withSpool<T>(
  parts: Parts,
  signal: AbortSignal | undefined,
  use: (fromStart: () => AsyncIterable<Buffer>) => Promise<T>,
): Promise<T> {
  const path = join(tmpdir(), `berth-${randomUUID()}`);
  const file = await open(path, "wx+", 0o600);
  try {
    await unlink(path);
    await writeFile(file, batchesOf(parts, signal));
    return await use(() => readFromStart(file));
  } finally {
    await file.close();
  }
}

async function* readFromStart(file: FileHandle): AsyncGenerator<Buffer, void> {
  let position = 0;
  while (true) {
    const { buffer, bytesRead } = await file.read(Buffer.allocUnsafe(READ_BYTES), 0, READ_BYTES, position);
    if (bytesRead === 0) {
      return;
    }
    position += bytesRead;
    yield buffer.subarray(0, bytesRead);
  }
}
