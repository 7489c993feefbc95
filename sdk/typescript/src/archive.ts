/** Reads a plain tar archive, one entry at a time and in bounded memory. The headers are decoded by `tar`. */

import { Header, Pax } from "tar";
import { BerthError } from "./errors.js";

const BLOCK_BYTES = 512;
const LONGEST_EXTENSION_BYTES = 1024 * 1024;

export interface Entry {
  type: string;
  path: string;
  linkpath: string;
  mode: number;
  mtime: Date | undefined;
  /** What is not read of it before the next entry is skipped. */
  content: AsyncIterable<Buffer>;
}

/** What the headers before an entry say of it, because its own had no room. */
type Extension = Partial<Pick<Pax, "path" | "linkpath" | "size">>;

export async function* readArchive(chunks: AsyncIterable<Buffer>): AsyncGenerator<Entry, void> {
  const source = chunks[Symbol.asyncIterator]();
  const reader = new ByteReader(source);
  try {
    let extension: Extension = {};
    for (let header = await readHeader(reader); !header.nullBlock; header = await readHeader(reader)) {
      const isExtension = /Header$|^NextFile/.test(header.type);
      const size = checkSize(isExtension ? header.size : (extension.size ?? header.size));
      const end = reader.position + Math.ceil(size / BLOCK_BYTES) * BLOCK_BYTES;
      if (isExtension) {
        extension = { ...extension, ...(await readExtension(reader, header.type, size)) };
      } else {
        yield toEntry(header, extension, reader.stream(size));
        extension = {};
      }
      await reader.skipTo(end);
    }
    // A download that has failed is cut off, even after what looks like the archive's end.
    await reader.skipRest();
  } finally {
    await source.return?.();
  }
}

async function readHeader(reader: ByteReader): Promise<Header> {
  const header = new Header(await reader.read(BLOCK_BYTES));
  if (!header.nullBlock && !header.cksumValid) {
    throw malformed("a header's checksum is wrong");
  }
  return header;
}

function checkSize(size = 0): number {
  if (!Number.isSafeInteger(size) || size < 0) {
    throw malformed(`an entry has the size ${size}`);
  }
  return size;
}

async function readExtension(reader: ByteReader, type: string, size: number): Promise<Extension> {
  if (size > LONGEST_EXTENSION_BYTES) {
    throw malformed(`a header has ${size} bytes`);
  }
  const text = (await reader.read(size)).toString();
  if (type === "NextFileHasLongPath") {
    return { path: text.split("\0")[0] };
  }
  if (type === "NextFileHasLongLinkpath") {
    return { linkpath: text.split("\0")[0] };
  }
  if (type === "ExtendedHeader") {
    return Object.fromEntries(Object.entries(Pax.parse(text)).filter(([, value]) => value !== undefined));
  }
  return {};
}

function toEntry(header: Header, extension: Extension, content: AsyncIterable<Buffer>): Entry {
  return {
    type: header.type,
    path: String(extension.path ?? header.path ?? ""),
    linkpath: String(extension.linkpath ?? header.linkpath ?? ""),
    mode: header.mode ?? 0o644,
    mtime: header.mtime,
    content,
  };
}

function malformed(why: string): BerthError {
  return new BerthError({ code: "copy_failed", cause: `the guest's archive is malformed: ${why}` });
}

class ByteReader {
  position = 0;
  readonly #source: AsyncIterator<Buffer>;
  #held: Buffer = Buffer.alloc(0);

  constructor(source: AsyncIterator<Buffer>) {
    this.#source = source;
  }

  async *stream(length: number): AsyncGenerator<Buffer, void> {
    const end = this.position + length;
    while (this.position < end) {
      yield await this.#take(end - this.position);
    }
  }

  async read(length: number): Promise<Buffer> {
    const parts: Buffer[] = [];
    for await (const part of this.stream(length)) {
      parts.push(part);
    }
    return Buffer.concat(parts);
  }

  async skipTo(position: number): Promise<void> {
    while (this.position < position) {
      await this.#take(position - this.position);
    }
  }

  async skipRest(): Promise<void> {
    let next = await this.#source.next();
    while (!next.done) {
      next = await this.#source.next();
    }
  }

  async #take(most: number): Promise<Buffer> {
    if (this.#held.length === 0) {
      const next = await this.#source.next();
      if (next.done) {
        throw malformed("it ends early");
      }
      this.#held = next.value;
    }
    const part = this.#held.subarray(0, most);
    this.#held = this.#held.subarray(part.length);
    this.position += part.length;
    return part;
  }
}
