// Writes drafts for every prompt of a file. Each finished prompt appends a line, so an interrupted job can resume.
import { hash, randomInt } from "node:crypto";
import { statSync } from "node:fs";
import pLimit from "p-limit";
import { z } from "zod";
import type { Usage } from "../clients/types.ts";
import { readExamples } from "../data/read.ts";
import type { SkippedRow } from "../data/records/rows.ts";
import type { DataSourceInput } from "../data/records/source.ts";
import type { Prompt } from "../method/prompt.ts";
import { omitDevices, PREVIOUS_SMALL_EMBEDDER } from "../scoring/settings.ts";
import { mapFailFast } from "../util/abort.ts";
import { ConflictError, getErrorMessage, SettingError } from "../util/errors.ts";
import { withExclusiveLock } from "../util/lock.ts";
import { deriveSeed } from "../util/random.ts";
import { validate } from "../util/validation.ts";
import { appendLine, readDraftsFile } from "./drafts-file.ts";
import { validateRequest, type WriteRequest } from "./request.ts";
import { writerSchema } from "./settings.ts";
import { openWriter, type WriterOptions } from "./write.ts";
import { identifyRanker, identifyWriter } from "./writer-identity.ts";

export interface WriteAllOptions extends WriterOptions, Omit<WriteRequest, "prompt" | "onRound" | "onDraft"> {
  prompts: DataSourceInput;
  /** A JSONL file. Prompts that it already contains are skipped. */
  output: string;
  /** The number of concurrent prompts. Default: 4. */
  concurrency?: number;
}

export interface WriteAllResult {
  output: string;
  seed: number;
  /** The number of prompts that this call wrote, and that the file already contained. */
  written: number;
  resumed: number;
  /** Rows that could not be read. */
  skipped: SkippedRow[];
  /** Prompts whose request failed. The next call retries them. */
  failed: SkippedRow[];
  /** The usage of this call only. */
  usage: Usage;
}

/** This many consecutive failures indicate a problem with the model, not with the prompts. */
const MAX_CONSECUTIVE_FAILURES = 8;

function computeDigest(value: unknown): string {
  const json = JSON.stringify(value, (_, member) => (typeof member === "function" ? `${member}` : member));
  return hash("sha256", json).slice(0, 16);
}

export async function writeAll(options: WriteAllOptions): Promise<WriteAllResult> {
  const { output, signal, onProgress } = options;
  if (statSync(output, { throwIfNoEntry: false })?.isDirectory()) {
    throw new SettingError(`output ${output} is a directory; expected the path of a JSONL file`);
  }
  const lock = { path: output, resourceKind: "file", lockfilePath: `${output}.lock`, signal, onProgress };
  return withExclusiveLock(lock, (signal) => writePendingPrompts({ ...options, signal }));
}

async function writePendingPrompts(options: WriteAllOptions): Promise<WriteAllResult> {
  const { prompts, output, concurrency = 4, signal, onProgress, ...writeOptions } = options;
  const { model, trained, contextTokens, local, ...request } = writeOptions;
  const limit = pLimit(validate(concurrency, z.int().positive(), "write: concurrency"));
  const { rows, skipped } = await readExamples(prompts, { need: "prompt", signal, onProgress });
  const { seed: requestedSeed, ...settings } = validateRequest({ ...request, prompt: rows[0].example }).settings;
  const source = validate({ model, trained }, writerSchema, "write").model;
  // Rate limits and devices do not affect the drafts, so they are not hashed.
  const computeJobId = (embedder: unknown): string =>
    computeDigest([
      typeof source === "string" ? source : [source.url, source.model, source.api],
      trained,
      { ...settings, embedder: omitDevices(embedder), rank: omitDevices(settings.rank) },
    ]);

  const { lines: finishedLines, prepareForAppend } = await readDraftsFile(output);
  // A file that was started with the previous default embedder continues with it.
  const previousJob = computeJobId(PREVIOUS_SMALL_EMBEDDER);
  const usesPreviousDefault = request.embedder === undefined && finishedLines[0]?.job === previousJob;
  if (usesPreviousDefault) request.embedder = PREVIOUS_SMALL_EMBEDDER;
  const job = usesPreviousDefault ? previousJob : computeJobId(settings.embedder);
  const seed = requestedSeed ?? finishedLines[0]?.jobSeed ?? randomInt(2 ** 31);
  if (finishedLines.some((line) => line.job !== job || line.jobSeed !== seed)) {
    throw new ConflictError(
      `${output} was written with another model, seed or settings: repeat those, or name a new file`,
    );
  }

  const knownIds = [...new Set(finishedLines.flatMap((line) => line.weightsId ?? []))];
  const weightsId = await identifyWriter(model, knownIds, { signal, onProgress });
  const rankWeightsId = await identifyRanker(settings.rank, { signal, onProgress });
  function assertSameWeights(field: "weightsId" | "rankWeightsId", id: string | undefined, role: string): void {
    if (id && finishedLines.some((line) => (line[field] ?? id) !== id)) {
      throw new ConflictError(`${output} was written when the ${role} had other weights: name a new file`);
    }
  }
  assertSameWeights("weightsId", weightsId, "model");
  assertSameWeights("rankWeightsId", rankWeightsId, "ranking model");

  // An id is the prompt's hash and its occurrence number, so rows may be added or reordered between calls.
  const occurrenceCounts = new Map<string, number>();
  const finishedIds = new Set(finishedLines.map(({ id }) => id));
  const pending = rows.flatMap(({ file, line, example: { instruction, system, history } }) => {
    const prompt: Prompt = { instruction, system, history };
    const promptHash = computeDigest(prompt);
    occurrenceCounts.set(promptHash, (occurrenceCounts.get(promptHash) ?? 0) + 1);
    const id = `${promptHash}-${occurrenceCounts.get(promptHash)}`;
    return finishedIds.has(id) ? [] : [{ id, prompt, file, line }];
  });
  const usage: Usage = { calls: 0, cachedCalls: 0, promptTokens: 0, completionTokens: 0 };
  const failed: SkippedRow[] = [];
  const result = { output, seed, written: 0, resumed: rows.length - pending.length, skipped, failed, usage };
  if (pending.length === 0) return result;

  // Detect an unwritable file before the model is loaded.
  prepareForAppend();
  await using writer = await openWriter({ model, trained, contextTokens, local, signal, onProgress });
  let done = result.resumed;
  let consecutiveFailureCount = 0;
  const reportProgress = (): void =>
    onProgress?.({ type: "progress", task: "Writing", done: done++, total: rows.length, unit: "samples" });

  async function writePrompt({ id, prompt, file, line }: (typeof pending)[number], signal: AbortSignal): Promise<void> {
    const reply = await writer.write({ ...request, prompt, seed: deriveSeed(seed, id), signal }).catch((error) => {
      // One prompt that is too long must not block the others on every resume.
      const isFatal = ++consecutiveFailureCount >= Math.min(MAX_CONSECUTIVE_FAILURES, rows.length);
      if (signal.aborted || isFatal) throw error;
      failed.push({ file, line, reason: getErrorMessage(error) });
    });
    // No line may be appended after a failed, possibly partial, write.
    signal.throwIfAborted();
    if (reply) {
      const { rounds, aspects, ...written } = reply;
      appendLine(output, { id, job, jobSeed: seed, weightsId, rankWeightsId, line, ...prompt, ...written });
      result.written++;
      consecutiveFailureCount = 0;
      for (const [key, amount] of Object.entries(written.usage) as [keyof Usage, number][]) {
        usage[key] = (usage[key] ?? 0) + amount;
      }
    }
    reportProgress();
  }
  reportProgress();
  await mapFailFast(pending, (row, signal) => limit(writePrompt, row, signal), signal);
  return result;
}
