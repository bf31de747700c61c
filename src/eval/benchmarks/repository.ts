// A benchmark's files, from a local clone or downloaded once at a pinned commit. They are parsed, never executed.

import { createHash } from "node:crypto";
import { existsSync } from "node:fs";
import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { getErrorMessage, NotFoundError } from "../../util/errors.ts";
import { decodeUtf8, replaceFile, resolveUserPath } from "../../util/files.ts";
import { getCacheDirectory } from "../../util/package.ts";
import { fetchWithProxy } from "../../util/proxy.ts";
import { isTransientStatus, runWithRetries, TransientError } from "../../util/retry.ts";
import type { EvaluationContext } from "../harness/context.ts";

export type RepositoryContext = Pick<EvaluationContext, "settings" | "report" | "signal" | "onProgress">;

interface Repository<Name extends string> {
  /** `owner/name` on GitHub. */
  name: string;
  commit: string;
  /** Each file's path and git blob hash. */
  files: Record<Name, readonly [string, string]>;
}

const computeBlobHash = (bytes: Buffer): string =>
  createHash("sha1").update(`blob ${bytes.length}\0`).update(bytes).digest("hex");

async function fetchBytes(url: string, signal: AbortSignal): Promise<Buffer> {
  function throwConnectionError(cause: unknown): never {
    throw new TransientError(getErrorMessage(cause), { cause });
  }
  // Parsed first, so that a malformed URL is not retried.
  const response = await fetchWithProxy(new URL(url), { signal }).catch(throwConnectionError);
  if (response.ok) return Buffer.from(await response.arrayBuffer().catch(throwConnectionError));
  await response.body?.cancel();
  const message = `HTTP ${response.status}`;
  throw isTransientStatus(response.status) ? new TransientError(message, { response }) : new Error(message);
}

/** Returns the local path of the file `key`, downloading it if necessary. */
export async function locateFile<Name extends string>(
  { settings, report, signal, onProgress }: RepositoryContext,
  { name, commit, files }: Repository<Name>,
  key: Name,
): Promise<string> {
  const [path, hash] = files[key];
  if (settings.path) {
    const file = join(resolveUserPath(settings.path), path);
    if (!existsSync(file)) throw new NotFoundError(`${settings.path} has no ${path}: expected a copy of ${name}`);
    if (computeBlobHash(await readFile(file)) !== hash)
      report.caveats.add(`${path} is not that of commit ${commit.slice(0, 7)}.`);
    return file;
  }
  const file = join(getCacheDirectory(), "benchmarks", name, commit, path);
  // A corrupt copy is downloaded again.
  if (existsSync(file) && computeBlobHash(await readFile(file)) === hash) return file;
  onProgress?.({ type: "info", message: `Downloading ${path} of ${name}` });
  try {
    const host = (process.env.DPWRITER_GITHUB_RAW || "https://raw.githubusercontent.com").replace(/\/+$/, "");
    const url = `${host}/${name}/${commit}/${path}`;
    const bytes = await runWithRetries(() => fetchBytes(url, signal), { signal, onProgress });
    if (computeBlobHash(bytes) !== hash)
      throw new Error(`the response is not the pinned file: expected the blob hash ${hash}`);
    await replaceFile(file, bytes);
    return file;
  } catch (cause) {
    signal.throwIfAborted();
    const advice = `Try again, or clone https://github.com/${name} and pass its directory with --path`;
    throw new Error(`${path} could not be downloaded (${getErrorMessage(cause)}). ${advice}`, { cause });
  }
}

/** Normalizes line endings, as Python's text mode does. */
export async function readRepositoryText<Name extends string>(
  context: RepositoryContext,
  repository: Repository<Name>,
  key: Name,
): Promise<string> {
  const file = await locateFile(context, repository, key);
  return decodeUtf8(await readFile(file), file).replaceAll("\r\n", "\n");
}
