// Records which checkpoint an evaluation used, since the run may be trained further afterwards.
import { existsSync } from "node:fs";
import { basename, dirname, join } from "node:path";
import { z } from "zod";
import { findCheckpoint, METADATA_FILE, RUN_FILE } from "../../model/checkpoint/metadata.ts";
import { computeChecksum } from "../../util/checksums.ts";
import { readJson } from "../../util/files.ts";

/** `name` is such as `rl/step-000100`. `id` changes with the checksums that the checkpoint stores. */
export const runCheckpointSchema = z.object({ name: z.string(), id: z.string() });
type RunCheckpoint = z.output<typeof runCheckpointSchema>;

/** Undefined unless `directory` is a run with a checkpoint. Reads no weights. */
export async function identifyLastCheckpoint(directory: string): Promise<RunCheckpoint | undefined> {
  const checkpoint = existsSync(join(directory, RUN_FILE)) && (await findCheckpoint(directory));
  if (!checkpoint) return undefined;
  const name = `${basename(dirname(checkpoint.directory))}/${basename(checkpoint.directory)}`;
  const { checksums } = await readJson(
    join(checkpoint.directory, METADATA_FILE),
    z.object({ checksums: z.json().optional() }),
  );
  return { name, id: computeChecksum(JSON.stringify([name, checksums])) };
}

/** A message if `evaluated` is no longer the last checkpoint of the run in `directory`. */
export async function describeStaleCheckpoint(
  directory: string,
  evaluated: RunCheckpoint | undefined,
): Promise<string | undefined> {
  if (!evaluated) return undefined;
  // Stored metrics stay readable when the checkpoints have been deleted or damaged.
  const last = await identifyLastCheckpoint(directory).catch(() => undefined);
  if (!last || last.id === evaluated.id) return undefined;
  return `These metrics are of ${evaluated.name}, and the run now has other weights (${last.name}). Evaluate again.`;
}
