/** The framing of a process's output: a byte for the kind, a 32-bit big-endian length, and the payload. */

import { protocolError } from "./errors.js";

export const FRAMES_TYPE = "application/vnd.berth.frames";

const HEADER_BYTES = 5;
const LONGEST_EVENT_BYTES = 4 * 1024 * 1024;
const KINDS = [undefined, "stdout", "stderr", "event"] as const;

/** A whole event, or as much of a frame of output as has arrived. */
export interface Piece {
  kind: "stdout" | "stderr" | "event";
  data: Buffer;
}

/** Parses the answer on one connection. */
export class FrameParser {
  /** The start of a header or of an event, which are of no use until they are whole. */
  #held: Buffer = Buffer.alloc(0);
  #kind: Piece["kind"] = "event";
  #missingBytes = 0;

  *parse(chunk: Buffer): Generator<Piece, void> {
    let rest = this.#held.length === 0 ? chunk : Buffer.concat([this.#held, chunk]);
    while (rest.length >= this.#bytesForNextStep()) {
      if (this.#missingBytes === 0) {
        this.#readHeader(rest);
        rest = rest.subarray(HEADER_BYTES);
      } else {
        const data = rest.subarray(0, this.#missingBytes);
        this.#missingBytes -= data.length;
        rest = rest.subarray(data.length);
        yield { kind: this.#kind, data };
      }
    }
    this.#held = rest;
  }

  #bytesForNextStep(): number {
    if (this.#missingBytes === 0) {
      return HEADER_BYTES;
    }
    return this.#kind === "event" ? this.#missingBytes : 1;
  }

  #readHeader(header: Buffer): void {
    const kind = KINDS[header.readUInt8(0)];
    const length = header.readUInt32BE(1);
    if (kind === undefined || (kind === "event" && length > LONGEST_EVENT_BYTES)) {
      throw protocolError(`the server sent a frame of kind ${header[0]} and ${length} bytes`);
    }
    this.#kind = kind;
    this.#missingBytes = length;
  }
}
