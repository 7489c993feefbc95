/**
 * Unpacks a tar archive from a guest, which may be hostile. Entries are written one at a time, and only through real
 * folders, so no link that the archive or an earlier one has made is ever followed.
 */

import type { Stats } from "node:fs";
import { link, lstat, mkdir, open, symlink, unlink } from "node:fs/promises";
import { dirname, join, resolve } from "node:path";
import { type Entry, readArchive } from "./archive.js";
import { BerthError, hasCode } from "./errors.js";
import { debug } from "./log.js";

const FILE_TYPES = ["File", "OldFile", "ContiguousFile"];
/** On Windows these would lead to another folder, drive or stream. */
const WINDOWS_SPECIALS = /[\\:]|[. ]$/;

/** The archive's one top entry becomes `destination`, whatever its name. */
export async function unpack(archive: AsyncIterable<Buffer>, destination: string): Promise<void> {
  const root = resolve(destination);
  for await (const entry of readArchive(archive)) {
    const path = await locate(root, entry.path);
    if (path === root) {
      await prepareRoot(root, entry);
    }
    await create(root, path, entry);
  }
}

async function prepareRoot(root: string, entry: Entry): Promise<void> {
  const existing = await lstatIfThere(root);
  if (existing !== undefined && localKind(existing) !== guestKind(entry)) {
    throw new BerthError({
      code: "wrong_file_type",
      cause: `${root} is a ${localKind(existing)}, and the guest's path is a ${guestKind(entry)}`,
      remedy: "download to another path, or remove that one first",
    });
  }
  await mkdir(dirname(root), { recursive: true });
}

function localKind(stats: Stats): string {
  if (stats.isSymbolicLink()) {
    return "link";
  }
  if (stats.isDirectory()) {
    return "folder";
  }
  return stats.isFile() ? "file" : "special file";
}

function guestKind({ type }: Entry): string {
  if (type === "SymbolicLink") {
    return "link";
  }
  if (type === "Directory") {
    return "folder";
  }
  return FILE_TYPES.includes(type) ? "file" : "special file";
}

/** The local path for a name in the archive. Each step to it from the root is a real folder. */
async function locate(root: string, name: string): Promise<string> {
  const [, ...rest] = name.split("/");
  const steps = rest.filter((step) => step !== "" && step !== ".");
  if (name.startsWith("/") || name.split("/").includes("..") || steps.some(isSpecialOnWindows)) {
    throw refusal(`the guest's archive has the path ${JSON.stringify(name)}, which leads outside it`);
  }
  let path = root;
  for (const step of steps) {
    if (!(await lstatIfThere(path))?.isDirectory()) {
      throw refusal(`the guest's archive has the path ${JSON.stringify(name)}, which is not within its folders`);
    }
    path = join(path, step);
  }
  return path;
}

function isSpecialOnWindows(step: string): boolean {
  return process.platform === "win32" && WINDOWS_SPECIALS.test(step);
}

async function create(root: string, path: string, entry: Entry): Promise<void> {
  if (entry.type === "Directory") {
    if (!(await makeRoom(path, true))) {
      await mkdir(path, (entry.mode & 0o777) | 0o700);
    }
  } else if (FILE_TYPES.includes(entry.type)) {
    await makeRoom(path, false);
    await createFile(path, entry);
  } else if (entry.type === "SymbolicLink") {
    await makeRoom(path, false);
    await symlink(entry.linkpath, path);
  } else if (entry.type === "Link") {
    await createHardLink(await locate(root, entry.linkpath), path);
  } else {
    debug("leaving out %s, which is of type %s", entry.path, entry.type);
  }
}

/** Removes a file or a link that is in the way. Says whether a folder is there, which only a folder may meet. */
async function makeRoom(path: string, isForFolder: boolean): Promise<boolean> {
  const existing = await lstatIfThere(path);
  if (existing === undefined) {
    return false;
  }
  if (!existing.isDirectory()) {
    await unlink(path);
    return false;
  }
  if (!isForFolder) {
    throw refusal(`${path} is a folder, and what the guest has in its place is not`);
  }
  return true;
}

async function createFile(path: string, entry: Entry): Promise<void> {
  const file = await open(path, "wx", entry.mode & 0o777);
  try {
    for await (const chunk of entry.content) {
      await file.writeFile(chunk);
    }
    if (entry.mtime !== undefined) {
      await file.utimes(entry.mtime, entry.mtime);
    }
  } finally {
    await file.close();
  }
}

async function createHardLink(target: string, path: string): Promise<void> {
  if (target === path || !(await lstatIfThere(target))?.isFile()) {
    throw refusal(`the guest's archive makes ${path} a hard link to what is not another file`);
  }
  await makeRoom(path, false);
  await link(target, path);
}

async function lstatIfThere(path: string): Promise<Stats | undefined> {
  try {
    return await lstat(path);
  } catch (error) {
    if (hasCode(error, "ENOENT")) {
      return undefined;
    }
    throw error;
  }
}

function refusal(cause: string): BerthError {
  return new BerthError({ code: "copy_failed", cause });
}
