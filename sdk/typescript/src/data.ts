import { Readable } from "node:stream";
import { orAbort } from "./abort.js";
import { invalidArgument } from "./errors.js";
import { debug } from "./log.js";

const READ_AHEAD_BYTES = 1024 * 1024;

/** Bytes, or text that is sent as UTF-8. */
export type Data = Uint8Array | string;

/** Data that is at hand or comes in parts, such as from a Node stream or a generator. */
export type Source = Data | Parts;

export type Parts = Iterable<Data> | AsyncIterable<Data>;

export function isData(source: Source): source is Data {
  return typeof source === "string" || ArrayBuffer.isView(source);
}

export function toBytes(data: Data): Uint8Array {
  if (!isData(data)) {
    throw invalidArgument(`data cannot be of type ${typeof data}`, "give a string or a Uint8Array");
  }
  return typeof data === "string" ? Buffer.from(data) : Buffer.from(data.buffer, data.byteOffset, data.byteLength);
}

/** Checks a source, and keeps a stream that fails before its turn from crashing the script: reading it will throw. */
export function adoptSource(source: Source): void {
  if (!isData(source) && !(Symbol.iterator in Object(source)) && !(Symbol.asyncIterator in Object(source))) {
    throw invalidArgument(`data cannot be of type ${typeof source}`, "give a string, a Uint8Array or an iterable");
  }
  if (source instanceof Readable) {
    source.once("error", (error) => debug("a source has failed: %s", error.message));
  }
}

/**
 * Joins the parts that come while the last batch is in use, so that small ones do not cost a request each. An abort
 * ends it at once, even if the source is waiting for something.
 */
export async function* batchesOf(parts: Parts, signal: AbortSignal | undefined): AsyncGenerator<Buffer, void> {
  const batches = Readable.from(copiesOf(parts), { objectMode: false, highWaterMark: READ_AHEAD_BYTES });
  const iterator = batches[Symbol.asyncIterator]();
  try {
    while (true) {
      const next = await orAbort(iterator.next(), signal);
      if (next.done) {
        return;
      }
      yield next.value;
    }
  } finally {
    batches.destroy();
    if (parts instanceof Readable && !parts.readableEnded) {
      parts.destroy();
    }
  }
}

/** Copies each part, since a source may fill the same buffer again while the last part is on its way. */
async function* copiesOf(parts: Parts): AsyncGenerator<Buffer, void> {
  for await (const part of parts) {
    if (part.length !== 0) {
      yield Buffer.from(toBytes(part));
    }
  }
}
