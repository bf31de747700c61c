// An export's directory is written atomically, and replaces only an unedited export of the same model.
import { existsSync } from "node:fs";
import { mkdir, readdir, realpath, rename, rm, writeFile } from "node:fs/promises";
import { basename, dirname, join } from "node:path";
import { EXPORT_FILE, type ExportRecord, readExportRecord } from "../model/config/export-record.ts";
import { computeFileChecksum, computeFileChecksums } from "../util/checksums.ts";
import { ConflictError, getErrorMessage } from "../util/errors.ts";
import { withExclusiveLock } from "../util/lock.ts";
import { CONFLICTS, findConflict } from "../util/overwrite.ts";
import type { JobOptions } from "../util/progress.ts";

/** Contents by file name. */
export type Files = Record<string, string | AsyncIterable<Uint8Array>>;

export function formatJson(value: unknown): string {
  return `${JSON.stringify(value, null, 2)}\n`;
}

/** Throws a `ConflictError` unless `output` is new, empty, or an unedited export from one of `sourceIds`. */
export async function checkOutput(output: string, sourceIds: readonly string[], signal?: AbortSignal): Promise<void> {
  const names = await readdir(output).catch((cause) => {
    if (cause.code === "ENOENT") return [];
    throw new ConflictError(`${output} cannot be the export's directory: ${getErrorMessage(cause)}`, { cause });
  });
  const fileNames = names.filter((name) => name !== EXPORT_FILE && name !== ".DS_Store");
  const record = await readExportRecord(output);
  const unexpectedName = fileNames.find((name) => !record?.files.includes(name));
  if (unexpectedName)
    throw new ConflictError(`${output} holds ${unexpectedName}, which no export wrote: choose another output`);
  for (const name of fileNames) {
    const path = join(output, name);
    const checksum = record?.checksums?.[name];
    const recorded = checksum && record?.sourceIds ? { sourceIds: record.sourceIds, checksum } : undefined;
    const conflict = findConflict(recorded, { sourceIds, checksum: await computeFileChecksum(path, signal) });
    if (conflict) throw new ConflictError(`${path} ${CONFLICTS[conflict]}: choose another output, or delete ${output}`);
  }
}

/** `inputs` are the directories that the export is made from. */
export async function assertIsNotInput(output: string, inputs: readonly string[]): Promise<void> {
  if (!existsSync(output)) return;
  const [outputPath, ...inputPaths] = await Promise.all([output, ...inputs].map((directory) => realpath(directory)));
  if (inputPaths.includes(outputPath)) {
    throw new ConflictError(`${output} is the model being exported: choose another output`);
  }
}

export async function writeFiles(directory: string, files: Files): Promise<void> {
  for (const [name, contents] of Object.entries(files))
    await writeFile(join(directory, name), contents, { flush: true });
}

/** Calls `fill` on a temporary directory beside `output`, then renames it to `output`. Returns the file names. */
export async function replaceDirectory(
  output: string,
  record: Omit<ExportRecord, "files" | "checksums"> & { sourceIds: string[] },
  { signal, onProgress }: JobOptions,
  fill: (directory: string) => Promise<void>,
): Promise<string[]> {
  const target = await realpath(output).catch(() => output);
  const [lockfilePath, partialDirectory, backupDirectory] = ["lock", "partial", "old"].map((suffix) =>
    join(dirname(target), `.${basename(target)}.${suffix}`),
  );
  const removeDirectory = (directory: string): Promise<void> => rm(directory, { recursive: true, force: true });
  return withExclusiveLock(
    { path: output, resourceKind: "export", lockfilePath, signal, onProgress },
    async (signal) => {
      try {
        await removeDirectory(partialDirectory);
        await mkdir(partialDirectory);
        await fill(partialDirectory);
        const files = (await readdir(partialDirectory)).sort();
        const checksums = await computeFileChecksums(partialDirectory, files, signal);
        await writeFiles(partialDirectory, { [EXPORT_FILE]: formatJson({ ...record, files, checksums }) });
        signal.throwIfAborted();
        // Check again: a large export takes minutes, during which `target` may have changed.
        await checkOutput(target, record.sourceIds, signal);
        await removeDirectory(backupDirectory);
        if (existsSync(target)) await rename(target, backupDirectory);
        await rename(partialDirectory, target);
        await removeDirectory(backupDirectory);
        return [...files, EXPORT_FILE];
      } finally {
        await removeDirectory(partialDirectory);
      }
    },
  );
}
