// Applies the rule of overwrite.ts to a run's data files, whose provenance is in outputs.json beside them.
import { existsSync } from "node:fs";
import { rename } from "node:fs/promises";
import { basename, dirname, join, relative } from "node:path";
import { z } from "zod";
import type { DataSourceInput } from "../data/records/source.ts";
import { computeFileChecksum } from "../util/checksums.ts";
import { ConflictError, type InputError } from "../util/errors.ts";
import { createVersionSchema, readOptionalJson, resolveUserPath, writeJson } from "../util/files.ts";
import {
  backUpUnrecordedFile,
  CONFLICTS,
  type Conflict,
  computeSourceIds,
  findConflict,
  type Provenance,
} from "../util/overwrite.ts";
import type { JobOptions } from "../util/progress.ts";

export interface OutputOptions extends JobOptions {
  /** The sources of the file. Editing a source, or adding another, is not a conflict. */
  sources: readonly DataSourceInput[];
}

const MANIFEST_FILE = "outputs.json";
const manifestSchema = z.object({
  version: createVersionSchema(1),
  files: z.record(z.string(), z.object({ sourceIds: z.array(z.string()), checksum: z.string() })),
});

async function readManifest(directory: string): Promise<Record<string, Provenance>> {
  return (await readOptionalJson(join(directory, MANIFEST_FILE), manifestSchema))?.files ?? {};
}

/** A path counts both as absolute and as relative to `directory`, so a run may move alone or with its sources. */
function computeDataSourceIds(directory: string, sources: OutputOptions["sources"]): string[] {
  const names = sources.map((source) => (typeof source === "string" ? source : source.path));
  return computeSourceIds(
    names.flatMap((name) => {
      const path = resolveUserPath(name);
      return existsSync(path) ? [path, relative(directory, path)] : name.replace(/@.*/, "");
    }),
  );
}

function createConflictError(path: string, conflict: Conflict): InputError {
  return new ConflictError(`${path} ${CONFLICTS[conflict]}: set output to a new directory, or move the file away`);
}

export async function hasOtherSource(path: string, sources: OutputOptions["sources"]): Promise<boolean> {
  const recorded = (await readManifest(dirname(path)))[basename(path)];
  if (!recorded || !existsSync(path)) return false;
  return findConflict(recorded, { ...recorded, sourceIds: computeDataSourceIds(dirname(path), sources) }) !== undefined;
}

/** Fails early, before expensive work. `commitOutput` repeats the check. */
export async function assertSameSource(path: string, sources: OutputOptions["sources"]): Promise<void> {
  if (await hasOtherSource(path, sources)) throw createConflictError(path, "otherSource");
}

/** Renames `partialPath` to `path`. If its content equals the previous output, a user's edit of `path` is kept. */
export async function commitOutput(partialPath: string, path: string, options: OutputOptions): Promise<void> {
  const directory = dirname(path);
  const files = await readManifest(directory);
  const recorded: Provenance | undefined = files[basename(path)];
  const sourceIds = computeDataSourceIds(directory, options.sources);
  const checksum = await computeFileChecksum(partialPath);
  const existingChecksum = existsSync(path) ? await computeFileChecksum(path) : checksum;
  if (existingChecksum !== checksum) {
    if (recorded?.checksum === checksum) {
      return options.onProgress?.({ type: "info", message: `${path} ${CONFLICTS.edited}, and is kept` });
    }
    const conflict = findConflict(recorded, { sourceIds, checksum: existingChecksum });
    if (conflict === "unrecorded") await backUpUnrecordedFile(path, options);
    else if (conflict) throw createConflictError(path, conflict);
  }
  await rename(partialPath, path);
  const manifest = { version: 1, files: { ...files, [basename(path)]: { sourceIds, checksum } } };
  await writeJson(join(directory, MANIFEST_FILE), manifest);
}
