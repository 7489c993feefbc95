/** What a server keeps beside its sandboxes. */

import type { Api } from "./api.js";
import { checkOptions } from "./check.js";
import type { ImageInfo, PullProgress, SnapshotInfo, VolumeInfo } from "./info.js";
import { readEvents } from "./json-lines.js";
import { type CallOptions, type Size, signalOnly } from "./options.js";
import { Cut } from "./retry.js";
import { segment } from "./wire.js";

export interface PullOptions extends CallOptions {
  onProgress?: (progress: PullProgress) => unknown;
}

export interface VolumeOptions extends CallOptions {
  size?: Size;
}

type PullEvent = ({ event: "progress" } & PullProgress) | { event: "pulled"; image: ImageInfo };

export class Images {
  readonly #api: Api;

  /** @internal */
  constructor(server: Api) {
    this.#api = server.under("/images");
  }

  async list(options: CallOptions = {}): Promise<ImageInfo[]> {
    return this.#api.get("", signalOnly(options));
  }

  async pull(image: string, options: PullOptions = {}): Promise<ImageInfo> {
    checkOptions(options, ["onProgress", "signal"]);
    const { onProgress, signal } = options;
    const { silence } = this.#api.transport;
    const retry = this.#api.retry(signal);
    return retry.until(async () => {
      const answer = await this.#api.open("POST", "/pull", { json: { image }, signal, silence });
      for await (const event of readEvents<PullEvent>(this.#api, answer, retry)) {
        if (event.event === "pulled") {
          return event.image;
        }
        await onProgress?.(event);
      }
      throw new Cut("the pull ended before its last event");
    });
  }

  async remove(name: string, options: CallOptions = {}): Promise<void> {
    await this.#api.change("DELETE", "", { ...signalOnly(options), query: { name } });
  }
}

export class Volumes {
  readonly #api: Api;

  /** @internal */
  constructor(server: Api) {
    this.#api = server.under("/volumes");
  }

  async list(options: CallOptions = {}): Promise<VolumeInfo[]> {
    return this.#api.get("", signalOnly(options));
  }

  async get(name: string, options: CallOptions = {}): Promise<VolumeInfo> {
    return this.#api.get(segment(name), signalOnly(options));
  }

  async create(name: string, options: VolumeOptions = {}): Promise<VolumeInfo> {
    checkOptions(options, ["size", "signal"]);
    return this.#api.change("PUT", segment(name), { json: { size: options.size }, signal: options.signal });
  }

  async remove(name: string, options: CallOptions = {}): Promise<void> {
    await this.#api.change("DELETE", segment(name), signalOnly(options));
  }
}

export class Snapshots {
  readonly #api: Api;

  /** @internal */
  constructor(server: Api) {
    this.#api = server.under("/snapshots");
  }

  async list(options: CallOptions = {}): Promise<SnapshotInfo[]> {
    return this.#api.get("", signalOnly(options));
  }

  async remove(name: string, options: CallOptions = {}): Promise<void> {
    await this.#api.change("DELETE", segment(name), signalOnly(options));
  }
}
