// Builds cold-start data. The sources are read twice, so that an invalid file is detected before any teacher call.
import { createHash } from "node:crypto";
import { existsSync } from "node:fs";
import { rm } from "node:fs/promises";
import { join } from "node:path";
import { z } from "zod";
import type { ChatModel, Usage } from "../clients/types.ts";
import { UsageTracker } from "../clients/usage.ts";
import { createNoRowsError } from "../data/read.ts";
import { type ExampleRow, formatSkippedRow, type SkippedRow } from "../data/records/rows.ts";
import { type Format, getPlannedAspects } from "../method/format.ts";
import type { Example } from "../method/prompt.ts";
import { ModelRegistry } from "../registry/model-registry.ts";
import type { RegistryOptions } from "../registry/types.ts";
import { identifyModel } from "../registry/weights-identity.ts";
import { isServer, toLocalModel } from "../scoring/settings.ts";
import { SettingError } from "../util/errors.ts";
import { createVersionSchema, readOptionalJson, resolveUserPath, writeJson } from "../util/files.ts";
import type { JobOptions } from "../util/progress.ts";
import { type AnnotationResult, type AnnotationSettings, annotateExample, listRequiredCalls } from "./annotate.ts";
import { addToEstimate, type TeacherEstimate } from "./estimate.ts";
import { type MixSettings, mixRows } from "./mix.ts";
import { assertSameSource } from "./output-files.ts";
import type { DataSettings } from "./settings.ts";
import { mapConcurrentOrdered, writeRows } from "./streams.ts";

export const COLD_START_FILE = "cold-start.jsonl";
const DROPPED_ROWS_FILE = "set-aside.jsonl";
const RECORD_FILE = "build.json";
/** The build stops if this many rows are rejected before the first one succeeds. */
const MAX_INITIAL_REJECTIONS = 50;

export interface BuildSettings extends DataSettings, MixSettings, AnnotationSettings {
  directory: string;
}

const recordSchema = z.object({
  version: createVersionSchema(1),
  /** The hash of the mixed rows and of the annotation settings. */
  digest: z.string(),
  teacher: z.string().optional(),
  teacherWeightsId: z.string().optional(),
  rows: z.int(),
  /** Dropped rows by cause. `rejected`: the teacher's responses were invalid; `unanswered`: the request failed. */
  setAside: z.object({
    unusable: z.int(),
    copies: z.int(),
    evaluation: z.int(),
    rejected: z.int(),
    unanswered: z.int(),
  }),
});

type BuildRecord = z.output<typeof recordSchema>;
type DropCause = keyof BuildRecord["setAside"];

export interface BuildResult extends Pick<BuildRecord, "rows" | "setAside"> {
  file: string;
  /** Lists each dropped row with its file, line and reason. */
  setAsideFile: string;
  /** Excludes earlier builds. */
  usage: Usage;
}

/** Returns the record of the build in `directory`, if that build is complete. */
export async function readBuild(directory: string): Promise<BuildRecord | undefined> {
  if (!existsSync(join(directory, COLD_START_FILE))) return undefined;
  return readOptionalJson(join(directory, RECORD_FILE), recordSchema);
}

export function createBuildResult(
  directory: string,
  { rows, setAside }: BuildRecord,
  usage = new UsageTracker().getUsage(),
): BuildResult {
  const file = join(directory, COLD_START_FILE);
  return { file, setAsideFile: join(directory, DROPPED_ROWS_FILE), rows, setAside, usage };
}

interface SourceScan {
  estimate: TeacherEstimate;
  digest: string;
  /** Whether some row needs no teacher. */
  hasCompleteRow: boolean;
  /** The stored build, if it has the same inputs and no row to retry. */
  finished?: BuildRecord;
}

export async function scanSources(build: BuildSettings, options: JobOptions): Promise<SourceScan> {
  const { format, templates, temperature, maxTokens, attempts, teacher } = build;
  const hash = createHash("sha256").update(JSON.stringify([format, templates, temperature, maxTokens, attempts]));
  const estimate: TeacherEstimate = { rows: 0, calls: 0, promptTokens: 0, completionTokens: 0 };
  const skipped: SkippedRow[] = [];
  let hasCompleteRow = false;
  for await (const row of mixRows(build, { ...options, aspects: format.aspects })) {
    hash.update(JSON.stringify("reason" in row ? row.line : row.example));
    if ("reason" in row) skipped[0] ??= row;
    else {
      addToEstimate(estimate, row.example, build);
      hasCompleteRow ||= listRequiredCalls(row.example, format).length === 0;
    }
  }
  if (estimate.rows === 0) throw createNoRowsError(build.sources?.[0] ?? "data.sources", skipped);
  const usageTracker = new UsageTracker(isServer(teacher) ? teacher.prices : undefined);
  usageTracker.recordCall(estimate);
  estimate.cost = usageTracker.getUsage().cost;

  const digest = hash.digest("hex");
  const storedRecord = await readBuild(build.directory);
  const isUpToDate =
    storedRecord?.digest === digest &&
    (!teacher || (storedRecord.teacher === getTeacherName(build) && !storedRecord.setAside.unanswered));
  return { estimate, digest, hasCompleteRow, finished: isUpToDate ? storedRecord : undefined };
}

function getTeacherName({ teacher }: BuildSettings): string | undefined {
  return isServer(teacher) ? (teacher.model ?? teacher.url) : teacher && toLocalModel(teacher).model;
}

export async function buildColdStart(build: BuildSettings, options: RegistryOptions): Promise<BuildResult> {
  const { teacher, format } = build;
  const outputDirectory = build.directory;
  const { estimate, digest, hasCompleteRow, finished } = await scanSources(build, options);
  const cache = build.cache ? resolveUserPath(build.cache) : join(outputDirectory, "replies.jsonl");
  await using registry = new ModelRegistry({ ...options, cache });
  if (finished && !(await hasTeacherChanged(build, finished, registry)))
    return createBuildResult(outputDirectory, finished);
  await assertSameSource(join(outputDirectory, COLD_START_FILE), build.sources ?? []);
  if (!teacher && !hasCompleteRow) {
    throw new SettingError(
      `No row has every part that format.layout=${format.layout} requires: name a teacher with --teacher or data.teacher`,
    );
  }
  const model = teacher && estimate.calls > 0 ? await registry.openChat(teacher) : undefined;
  const teacherWeightsId = teacher && model && (await identifyModel(registry, teacher, "chat"));
  const counts = await writeData(build, model, estimate.rows, options);
  const record = { version: 1, digest, teacher: getTeacherName(build), teacherWeightsId, ...counts } as const;
  await writeJson(join(outputDirectory, RECORD_FILE), record);
  return createBuildResult(outputDirectory, record, model?.getUsage());
}

/** A finished build needs no teacher, so one that cannot be opened counts as unchanged. */
async function hasTeacherChanged(
  { teacher }: BuildSettings,
  record: BuildRecord,
  registry: ModelRegistry,
): Promise<boolean> {
  if (!teacher || !record.teacherWeightsId) return false;
  const { signal } = registry.options;
  const weightsId = await identifyModel(registry, teacher, "chat").catch(() => signal?.throwIfAborted());
  return (weightsId ?? record.teacherWeightsId) !== record.teacherWeightsId;
}

type RowOutcome = ExampleRow | (SkippedRow & { cause: DropCause });

async function writeData(
  build: BuildSettings,
  teacher: ChatModel | undefined,
  total: number,
  { signal, onProgress }: JobOptions,
): Promise<Pick<BuildRecord, "rows" | "setAside">> {
  const { format } = build;
  const droppedFile = join(build.directory, DROPPED_ROWS_FILE);

  async function processRow(row: ExampleRow | SkippedRow, signal: AbortSignal): Promise<RowOutcome> {
    if ("reason" in row) return { ...row, cause: getDropCause(row) };
    const { file, line, example } = row;
    const [missingPart] = listRequiredCalls(example, format);
    if (!teacher && missingPart)
      return { file, line, reason: `no ${missingPart}, and no teacher to write it`, cause: "unanswered" };
    const result: AnnotationResult = teacher ? await annotateExample(teacher, example, build, signal) : { example };
    if ("example" in result) return { file, line, example: trimToFormat(format, result.example) };
    return { file, line, reason: result.reason, cause: result.requestFailed ? "unanswered" : "rejected" };
  }

  const setAside = { unusable: 0, copies: 0, evaluation: 0, rejected: 0, unanswered: 0 };
  let rowCount = 0;
  let firstFailure: SkippedRow | undefined;
  // Enough rows in flight to saturate the teacher while the oldest row waits for a retry.
  const concurrency = isServer(build.teacher) ? 8 * build.teacher.concurrency : 32;
  const inputRows = mixRows(build, { signal, aspects: format.aspects });
  const outcomes = mapConcurrentOrdered(inputRows, concurrency, processRow, signal);
  const outputOptions = { sources: build.sources ?? [], onProgress };
  await writeRows(join(build.directory, COLD_START_FILE), outputOptions, async (writeExample) => {
    await writeRows(droppedFile, outputOptions, async (writeDroppedRow) => {
      for await (const outcome of outcomes) {
        if ("example" in outcome) {
          await writeExample(outcome.example);
          rowCount++;
        } else {
          const { file, line, cause, reason } = outcome;
          await writeDroppedRow({ file, line, cause, reason });
          setAside[cause]++;
          if (cause !== "rejected" && cause !== "unanswered") continue;
          firstFailure ??= outcome;
          if (rowCount === 0 && setAside.rejected === MAX_INITIAL_REJECTIONS) break;
        }
        const done = rowCount + setAside.rejected + setAside.unanswered;
        onProgress?.({ type: "progress", task: "Cold-start data", done, total, unit: "samples" });
      }
    });
    if (firstFailure) {
      const message = `${setAside.rejected + setAside.unanswered} of ${total} rows could not be completed; see ${droppedFile}. The first is ${formatSkippedRow(firstFailure)}`;
      if (rowCount === 0) throw new Error(`Stopped without a usable row. ${message}`);
      onProgress?.({ type: "warning", message });
    }
    // If the process is killed, the old record must not remain with the new rows.
    await rm(join(build.directory, RECORD_FILE), { force: true });
  });
  return { rows: rowCount, setAside };
}

function getDropCause(row: SkippedRow): DropCause {
  if (!("duplicate" in row)) return "unusable";
  return row.duplicate === "evaluation" ? "evaluation" : "copies";
}

function trimToFormat(format: Format, { plan = {}, reasoning, answer, ...prompt }: Example): Example {
  const planEntries = getPlannedAspects(format).map(({ tag }) => [tag, plan[tag]]);
  return {
    ...prompt,
    plan: planEntries.length > 0 ? Object.fromEntries(planEntries) : undefined,
    reasoning: format.layout.endsWith("reasoning") ? reasoning : undefined,
    answer,
  };
}
