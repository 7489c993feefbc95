import { createReadStream } from "node:fs";
import { stat } from "node:fs/promises";
import type { Api, Call } from "./api.js";
import { checkOptions } from "./check.js";
import { adoptSource, isData, type Source, toBytes } from "./data.js";
import { FileNotFoundError, hasCode, invalidArgument } from "./errors.js";
import type { FileEntry, FileEvent } from "./info.js";
import { readEvents } from "./json-lines.js";
import type { CallOptions } from "./options.js";
import { Cut } from "./retry.js";
import { withSpool } from "./spool.js";
import type { Body } from "./transport.js";

export interface FileOptions extends CallOptions {
  /** Whose rights apply, in place of those of the sandbox's own user. */
  user?: string;
}

export interface ReadOptions extends FileOptions {
  offset?: number;
  /** The most bytes to read. */
  length?: number;
}

export interface ModeOptions extends FileOptions {
  /** Such as `0o755`. */
  mode?: number;
}

export interface DepthOptions extends FileOptions {
  /** How many levels of folders to list. 1 by default. */
  depth?: number;
}

export interface RecursiveOptions extends FileOptions {
  recursive?: boolean;
}

/** The files of a running sandbox. A path may be relative to its working folder. */
export class Files {
  readonly #api: Api;

  /** @internal */
  constructor(sandbox: Api) {
    this.#api = sandbox.under("/files");
  }

  async read(path: string, options: ReadOptions = {}): Promise<Buffer> {
    const chunks: Buffer[] = [];
    for await (const chunk of this.readChunks(path, options)) {
      chunks.push(chunk);
    }
    return Buffer.concat(chunks);
  }

  async readText(path: string, options: ReadOptions = {}): Promise<string> {
    return (await this.read(path, options)).toString();
  }

  /** Streams a file. It resumes after a cut, and fails if the file has changed by then. */
  async *readChunks(path: string, options: ReadOptions = {}): AsyncGenerator<Buffer, void> {
    checkOptions(options, ["offset", "length", "user", "signal"]);
    const { user, signal } = options;
    const retry = this.#api.retry(signal);
    let { offset = 0, length } = options;
    let version: string | undefined;
    while (true) {
      try {
        const headers = version === undefined ? {} : { "if-match": version };
        const query = { path, user, offset, length };
        const answer = await this.#api.open("GET", "/content", { query, headers, signal });
        for await (const chunk of answer.chunks()) {
          version = answer.headers.etag;
          offset += chunk.length;
          length = length === undefined ? undefined : length - chunk.length;
          retry.progressed();
          yield chunk;
        }
        return;
      } catch (error) {
        await retry.after(error);
      }
    }
  }

  /**
   * Makes the parents, and replaces the file once all has arrived. After a cut it begins again, so an iterable is
   * gathered in a temporary file first.
   */
  async write(path: string, data: Source, options: ModeOptions = {}): Promise<FileEntry> {
    checkOptions(options, ["mode", "user", "signal"]);
    adoptSource(data);
    if (isData(data)) {
      const bytes = toBytes(data);
      return this.#put(path, () => bytes, options);
    }
    return withSpool(data, options.signal, (fromStart) => this.#put(path, fromStart, options));
  }

  /** The entry at that path. A link is not followed. */
  async stat(path: string, options: FileOptions = {}): Promise<FileEntry> {
    checkOptions(options, ["user", "signal"]);
    return this.#api.get("/stat", toCall(path, options));
  }

  async exists(path: string, options: FileOptions = {}): Promise<boolean> {
    try {
      await this.stat(path, options);
      return true;
    } catch (error) {
      if (error instanceof FileNotFoundError || hasCode(error, "wrong_file_type")) {
        return false;
      }
      throw error;
    }
  }

  /** Entries by name, each folder before its contents. */
  async list(path: string, options: DepthOptions = {}): Promise<FileEntry[]> {
    checkOptions(options, ["depth", "user", "signal"]);
    return this.#api.get("/list", toCall(path, options));
  }

  /** Makes a folder and its parents, unless it is there. */
  async makeFolder(path: string, options: ModeOptions = {}): Promise<FileEntry> {
    checkOptions(options, ["mode", "user", "signal"]);
    return this.#api.change("POST", "/folder", toCall(path, options));
  }

  /** Renames, and makes the parents. */
  async move(path: string, to: string, options: FileOptions = {}): Promise<FileEntry> {
    checkOptions(options, ["user", "signal"]);
    return this.#api.change("POST", "/move", toCall(path, { ...options, to }));
  }

  async remove(path: string, options: RecursiveOptions = {}): Promise<void> {
    checkOptions(options, ["recursive", "user", "signal"]);
    await this.#api.change("DELETE", "", toCall(path, options));
  }

  /** Changes in a folder, from the first event, `watching`, on. After a cut it goes on with an `overflow`. */
  async *watch(path: string, options: RecursiveOptions = {}): AsyncGenerator<FileEvent, void> {
    checkOptions(options, ["recursive", "user", "signal"]);
    const retry = this.#api.retry(options.signal);
    const call = { ...toCall(path, options), silence: this.#api.transport.silence };
    let wasWatching = false;
    while (true) {
      try {
        for await (const event of readEvents<FileEvent>(
          this.#api,
          await this.#api.open("GET", "/watch", call),
          retry,
        )) {
          if (event.event !== "watching") {
            retry.progressed();
          }
          yield wasWatching && event.event === "watching" ? { event: "overflow" } : event;
          wasWatching = true;
        }
        throw new Cut("the watch has ended");
      } catch (error) {
        await retry.after(error);
      }
    }
  }

  /** Makes `path` a copy of a local folder or file. A folder is merged into one that is there. */
  async upload(localPath: string, path: string, options: FileOptions = {}): Promise<void> {
    checkOptions(options, ["user", "signal"]);
    const local = await stat(localPath);
    if (local.isFile()) {
      await this.#put(path, () => createReadStream(localPath), { ...options, mode: local.mode & 0o777 });
      return;
    }
    if (!local.isDirectory()) {
      throw invalidArgument(`${localPath} is neither a file nor a folder`);
    }
    const { pack } = await import("./pack.js");
    const call = { ...toCall(path, options), headers: { "content-type": "application/x-tar" } };
    await this.#api
      .retry(options.signal)
      .until(() => this.#api.once("PUT", "/tree", { ...call, body: pack(localPath) }));
  }

  /**
   * Makes `localPath` a copy of a folder or file of the guest, and writes nothing outside it. A folder is merged into
   * one that is there. Links are copied and never followed; owners, set-id bits and devices are left out.
   * A `localPath` that is there as another kind (file, folder or link) is refused.
   */
  async download(path: string, localPath: string, options: FileOptions = {}): Promise<void> {
    checkOptions(options, ["user", "signal"]);
    const { unpack } = await import("./unpack.js");
    await this.#api.retry(options.signal).until(async () => {
      const answer = await this.#api.open("GET", "/tree", toCall(path, options));
      await unpack(answer.chunks(), localPath);
    });
  }

  #put(path: string, makeBody: () => Body, options: ModeOptions): Promise<FileEntry> {
    const attempt = () => this.#api.once<FileEntry>("PUT", "/content", { ...toCall(path, options), body: makeBody() });
    return this.#api.retry(options.signal).until(attempt);
  }
}

/** Every option but the signal is a parameter of the query. */
function toCall<T extends FileOptions>(path: string, { signal, ...rest }: T): Call {
  return { query: { path, ...rest }, signal };
}
