import { createWriteStream } from "node:fs";
import { mkdir, rename } from "node:fs/promises";
import { basename, dirname, join } from "node:path";
import { pipeline } from "node:stream/promises";
import { ZipFile } from "node:zlib";
import { makeDisposable } from "../../../../../util/disposable.ts";

const SHARED_LIBRARY_PATTERN = /\.so(\.\d+)*$/;
const LICENSE_PATTERN = /\.dist-info\/licenses\/|(^|\/)(licen[cs]e|notice|copying)(\.(txt|md))?$/i;

export interface ExtractionOptions {
  outputDirectory: string;
  /** Where each file is written before it is renamed, so it must be on the file system of `outputDirectory`. */
  temporaryPath: string;
  signal?: AbortSignal;
}

/**
 * Extracts a wheel's shared libraries and licence files to their site-packages paths, and returns their sizes by path.
 * Each file is replaced atomically, because another process may have the previous one mapped into memory.
 */
export async function extractWheel(
  wheelPath: string,
  { outputDirectory, temporaryPath, signal }: ExtractionOptions,
): Promise<Record<string, number>> {
  const fileSizes: Record<string, number> = {};
  await using archive = makeDisposable(await ZipFile.open(wheelPath));
  for (const name of archive.keys()) {
    if (!SHARED_LIBRARY_PATTERN.test(name) && !LICENSE_PATTERN.test(name)) continue;
    const entry = await archive.get(name);
    if (!entry.isFile) continue;
    if (name.split("/").some((segment) => segment === "" || segment === "..")) {
      throw new Error(`${basename(wheelPath)}: the entry ${JSON.stringify(name)} is not a path inside the archive`);
    }
    const outputPath = join(outputDirectory, name);
    await mkdir(dirname(outputPath), { recursive: true });
    await pipeline(entry.contentIterator(), createWriteStream(temporaryPath, { flush: true }), { signal });
    await rename(temporaryPath, outputPath);
    fileSizes[name] = entry.size;
  }
  return fileSizes;
}
