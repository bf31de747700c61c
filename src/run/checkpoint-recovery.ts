// Falls back from damaged checkpoints to the last intact one. Damaged ones are renamed, never deleted.
import { existsSync } from "node:fs";
import { rename } from "node:fs/promises";
import { basename, join } from "node:path";
import { z } from "zod";
import { type VerifyOptions, verifyCheckpoint } from "../model/checkpoint/integrity.ts";
import {
  type Checkpoint,
  findCheckpoint,
  formatCheckpointName,
  listCheckpoints,
  METADATA_FILE,
  readStepCheckpoint,
} from "../model/checkpoint/metadata.ts";
import { InputError, wrapInputError } from "../util/errors.ts";
import { readJson } from "../util/files.ts";
import { findUnusedPath } from "../util/overwrite.ts";
import type { JobOptions } from "../util/progress.ts";
import { getRunPaths } from "./directory.ts";

const DAMAGED_PREFIX = "damaged-";

/** Verifies the weights of each stage's last checkpoint. The caller holds the run's lock. */
export async function recoverRun(runDirectory: string, { signal, onProgress }: JobOptions): Promise<void> {
  const paths = getRunPaths(runDirectory);
  for (const stageDirectory of [paths.sft, paths.rl]) await recoverStage(stageDirectory, { signal, onProgress });
  // Training does not depend on the best checkpoint, so it continues without one.
  const { damaged } = await findDamagedCheckpoints(paths.best, { signal });
  await quarantineCheckpoints(damaged, onProgress);
}

/** The run's last checkpoint or, if its metadata is unreadable, the one that `recoverRun` would fall back to. */
export function findResumeCheckpoint(runDirectory: string): Promise<Checkpoint | undefined> {
  return findCheckpoint(runDirectory).catch(async (error) => {
    const paths = getRunPaths(runDirectory);
    const stageDirectory = (await listCheckpoints(paths.rl)).length > 0 ? paths.rl : paths.sft;
    const { lastIntact } = await findDamagedCheckpoints(stageDirectory, {});
    if (!lastIntact) throw error;
    return lastIntact;
  });
}

/** Makes an intact checkpoint the stage's last. If all are damaged, it throws and renames nothing. */
export async function recoverStage(stageDirectory: string, options: VerifyOptions & JobOptions): Promise<void> {
  const { damaged, lastIntact } = await findDamagedCheckpoints(stageDirectory, options);
  const [newestError] = damaged.values();
  if (newestError && !lastIntact) {
    throw wrapInputError(
      newestError,
      `${newestError.message}. No earlier checkpoint is intact: restore a copy, or delete ${stageDirectory} to repeat the stage`,
    );
  }
  await quarantineCheckpoints(damaged, options.onProgress);
}

export function isQuarantined(stageDirectory: string, step: number): boolean {
  return existsSync(join(stageDirectory, DAMAGED_PREFIX + formatCheckpointName(step)));
}

/** The checkpoints after the last intact one, newest first, each with its error. */
async function findDamagedCheckpoints(
  stageDirectory: string,
  options: VerifyOptions,
): Promise<{ damaged: Map<string, InputError>; lastIntact?: Checkpoint }> {
  const damaged = new Map<string, InputError>();
  for (const directory of (await listCheckpoints(stageDirectory)).reverse()) {
    try {
      const checkpoint = await readStepCheckpoint(directory);
      await verifyCheckpoint(join(directory, METADATA_FILE), options);
      return { damaged, lastIntact: checkpoint };
    } catch (error) {
      if (!(error instanceof InputError) || (await isFromLaterRelease(directory))) throw error;
      damaged.set(directory, error);
    }
  }
  return { damaged };
}

function isFromLaterRelease(checkpointDirectory: string): Promise<boolean> {
  return readJson(join(checkpointDirectory, METADATA_FILE), z.object({ version: z.int().gt(1) })).then(
    () => true,
    () => false,
  );
}

async function quarantineCheckpoints(
  damaged: ReadonlyMap<string, InputError>,
  onProgress: JobOptions["onProgress"],
): Promise<void> {
  for (const [directory, error] of damaged) {
    const destination = findUnusedPath(join(directory, "..", DAMAGED_PREFIX + basename(directory)));
    await rename(directory, destination);
    onProgress?.({ type: "warning", message: `${error.message}. The checkpoint was moved to ${destination}` });
  }
}
