// The run directory: its layout, its record (run.json) and its lock. docs/formats.md describes the files.
import { existsSync } from "node:fs";
import { mkdir, readdir } from "node:fs/promises";
import { join } from "node:path";
import { check } from "proper-lockfile";
import { z } from "zod";
import { RUN_FILE } from "../model/checkpoint/metadata.ts";
import { readerVersionSchema } from "../model/config/reader-version.ts";
import { ConflictError, getErrorMessage } from "../util/errors.ts";
import { readOptionalJson, writeJson } from "../util/files.ts";
import { acquireExclusiveLock, STALE_MS, withLock } from "../util/lock.ts";
import type { JobOptions } from "../util/progress.ts";
import { defineFormat, RUN_MIGRATIONS } from "./migrations.ts";

export type StageName = "sft" | "rl";

/** Relative to the run directory. A stage's own module names the checkpoints, logs and data sets inside its directory. */
const LAYOUT = {
  record: RUN_FILE,
  config: "config.yaml",
  lock: ".lock",
  responseCache: "replies.jsonl",
  exportTest: ".export-test",
  data: "data",
  dataSettings: "data/stage.json",
  filterSettings: "data/filter-stage.json",
  filterScores: "data/scores.jsonl",
  dataResponseCache: "data/replies.jsonl",
  sft: "sft",
  sftSettings: "sft/stage.json",
  rl: "rl",
  rlSettings: "rl/stage.json",
  scorerSettings: "rl/scorer.json",
  calibration: "rl/calibration.json",
  best: "rl/best",
  validationSettings: "rl/best/stage.json",
  heldOutBefore: "check/before.json",
  heldOutAfter: "check/after.json",
};

export type RunPaths = Record<keyof typeof LAYOUT | "root", string>;

export function getRunPaths(runDirectory: string): RunPaths {
  const entries = Object.entries(LAYOUT).map(([name, path]) => [name, join(runDirectory, path)]);
  return { root: runDirectory, ...Object.fromEntries(entries) };
}

const runRecordSchema = z.object({
  /** The config's `model`. */
  model: z.string(),
  /** The hub revision, directory or checkpoint that `model` resolved to. */
  pinned: z.string(),
  /** The date that chat templates print as the current date. */
  date: z.iso.date(),
  /** Applies to the data and the scorer. The policy's is in each checkpoint, inherited from the starting checkpoint. */
  readerVersion: readerVersionSchema,
  /** The local engine's execution limits, which are validated against the engine's schema when they are applied. */
  sizes: z.looseObject({}).optional(),
});

const runFormat = defineFormat(runRecordSchema, RUN_MIGRATIONS);

export type RunRecord = z.output<typeof runRecordSchema>;

export function readRunRecord(runDirectory: string): Promise<RunRecord | undefined> {
  return readOptionalJson(getRunPaths(runDirectory).record, runFormat.schema);
}

export function writeRunRecord(runDirectory: string, record: RunRecord): Promise<void> {
  return writeJson(getRunPaths(runDirectory).record, { version: runFormat.version, ...record });
}

/** Makes this process the only writer of `runDirectory`, until the returned function is called. */
export async function lockRun(
  runDirectory: string,
  onLost: (error: Error) => void,
  { signal, onProgress }: JobOptions = {},
): Promise<() => Promise<void>> {
  const paths = getRunPaths(runDirectory);
  await mkdir(runDirectory, { recursive: true }).catch((cause) => {
    throw new ConflictError(`${runDirectory} cannot be the run directory: ${getErrorMessage(cause)}`, { cause });
  });
  const hasEntries = (await readdir(runDirectory)).some((name) => !name.startsWith(".") && !name.startsWith(RUN_FILE));
  // The data stages may run before the record is written.
  const markerFiles = [paths.record, paths.dataSettings, paths.filterScores];
  if (hasEntries && !markerFiles.some(existsSync)) {
    throw new ConflictError(`${runDirectory} holds other files and is not a run: set output to a new directory`);
  }
  return acquireExclusiveLock(
    { path: runDirectory, resourceKind: "run", lockfilePath: paths.lock, signal, onProgress },
    onLost,
  );
}

/** Whether any process holds the run's lock. */
export function isRunLocked(runDirectory: string): Promise<boolean> {
  return check(runDirectory, { lockfilePath: getRunPaths(runDirectory).lock, stale: STALE_MS });
}

/** `action` receives a signal that also aborts if the lock is lost. */
export function withRunLock<T>(
  runDirectory: string,
  { signal, onProgress }: JobOptions,
  action: (signal: AbortSignal) => Promise<T>,
): Promise<T> {
  return withLock((onLost) => lockRun(runDirectory, onLost, { signal, onProgress }), signal, action);
}
