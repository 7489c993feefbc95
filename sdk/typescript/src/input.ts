/** Sends a process's input, each byte once, over as many connections as it takes. */

import type { Api, Call } from "./api.js";
import { batchesOf, isData, type Source, toBytes } from "./data.js";
import { hasCode, messageOf } from "./errors.js";
import { debug } from "./log.js";
import { Cut } from "./retry.js";
import { now } from "./time.js";

const REQUEST_BYTES = 4 * 1024 * 1024;
const NOTHING = new Uint8Array();

/** For each process, how many requests were cut and so may still reach the guest. */
const strays = new WeakMap<Api, number>();

interface InputAnswer {
  offset: number;
}

/** Adds to whatever input the process has had, from this script or another. */
export async function appendInput(process: Api, source: Source, signal: AbortSignal | undefined): Promise<void> {
  const offset = await process.retry(signal).until(() => askOffset(process, signal));
  await sendSource(process, source, offset, signal);
}

/** Sends all of a process's input, and its end if it has one. As in a shell's pipeline, it need not read it all. */
export async function feedInput(process: Api, source: Source, hasEnd: boolean, signal: AbortSignal): Promise<void> {
  await whileInputIsTaken(sendSource(process, source, 0, signal));
  if (hasEnd) {
    await endInput(process, signal);
  }
}

export function endInput(process: Api, signal: AbortSignal | undefined): Promise<void> {
  const call = { query: { end: true }, body: NOTHING, signal };
  return whileInputIsTaken(process.retry(signal).until(() => post(process, call)));
}

async function whileInputIsTaken(sending: Promise<unknown>): Promise<void> {
  try {
    await sending;
  } catch (error) {
    if (!hasCode(error, "input_closed", "process_ended")) {
      throw error;
    }
    debug("the input has ended early: %s", messageOf(error));
  }
}

async function sendSource(process: Api, source: Source, start: number, signal?: AbortSignal): Promise<void> {
  if (isData(source)) {
    return sendBytes(process, toBytes(source), start, signal);
  }
  let offset = start;
  for await (const batch of batchesOf(source, signal)) {
    await sendBytes(process, batch, offset, signal);
    offset += batch.length;
  }
}

/** Sends bytes that belong at the offset `start` of the input. */
async function sendBytes(process: Api, bytes: Uint8Array, start: number, signal?: AbortSignal): Promise<void> {
  const retry = process.retry(signal);
  let offset = start;
  while (offset < start + bytes.length) {
    const body = bytes.subarray(offset - start, offset - start + REQUEST_BYTES);
    const sentAt = now();
    let reached: number;
    try {
      reached = await post(process, { query: { offset }, body, signal });
    } catch (error) {
      await retry.after(error);
      reached = await retry.until(() => askOffset(process, signal));
      retry.workedSince(sentAt);
    }
    if (reached > offset) {
      offset = reached;
      retry.progressed();
    }
  }
}

function askOffset(process: Api, signal: AbortSignal | undefined): Promise<number> {
  return post(process, { body: NOTHING, signal, silence: process.transport.silence });
}

/**
 * One request, which gives the offset after it. The request that reaches the guest last takes over, and that can be
 * one that was cut earlier. So each cut excuses one `input_busy`; any other means that there is a second writer.
 */
async function post(process: Api, call: Call): Promise<number> {
  try {
    return (await process.once<InputAnswer>("POST", "/input", call)).offset;
  } catch (error) {
    const count = strays.get(process) ?? 0;
    if (error instanceof Cut) {
      strays.set(process, count + 1);
    } else if (count > 0 && hasCode(error, "input_busy")) {
      strays.set(process, count - 1);
      throw new Cut("a request that was cut earlier has taken over the input");
    }
    throw error;
  }
}
