// Stored evaluations: OUTPUT/eval/NAME/result.json, where OUTPUT is the run directory if the model is a run.
import { existsSync } from "node:fs";
import { copyFile, mkdir, readdir, rename } from "node:fs/promises";
import { join } from "node:path";
import { z } from "zod";
import { createVersionSchema, readOptionalJson, readOptionalText, replaceFile, writeJson } from "../../util/files.ts";
import { chooseDefaultPath, computeSourceIds } from "../../util/overwrite.ts";
import { describeStaleCheckpoint, runCheckpointSchema } from "./run-checkpoint.ts";

export const RESULT_FILE = "result.json";
const SOURCE_FILE = "source.json";
const sourceSchema = z.object({ version: createVersionSchema(1), sourceId: z.string() });
const numberRecordSchema = z.record(z.string(), z.number());

const promptResultSchema = z.object({
  id: z.string(),
  /** By metric name. A metric that could not be computed is absent. */
  values: numberRecordSchema,
  /** The number of scores that each value averages, where prompts are weighted unequally. */
  weights: numberRecordSchema.optional(),
  /** Arena-Hard's style features. */
  style: z.array(z.number()).optional(),
  matches: z.array(z.object({ a: z.string(), b: z.string(), margin: z.number() })).optional(),
});

const evaluationSchema = z.object({
  version: createVersionSchema(1),
  /** The result directory's name. Default: the benchmark's name. */
  name: z.string(),
  benchmark: z.string(),
  model: z.string(),
  /** Present if the model is the run that holds the result. */
  checkpoint: runCheckpointSchema.optional(),
  /** What produced the metrics: judge, scorer, embedder, equivalence, sampling, samples. */
  setup: z.record(z.string(), z.string()),
  metrics: z.record(z.string(), z.object({ value: z.number(), low: z.number(), high: z.number() })),
  /** Scores of parts of the benchmark, such as its domains or iterations. */
  breakdown: numberRecordSchema,
  counts: z.object({
    prompts: z.int(),
    drafts: z.int(),
    brokenDrafts: z.int(),
    cutDrafts: z.int(),
    judgments: z.int(),
    failedJudgments: z.int(),
  }),
  /** The number of malformed drafts and failed judgments, by reason. */
  failures: numberRecordSchema,
  /** Why the metrics are not comparable with the public leaderboard's. */
  caveats: z.array(z.string()),
  perPrompt: z.array(promptResultSchema),
  /** A few answers to the first prompts. */
  examples: z.array(z.object({ id: z.string(), prompt: z.string(), answers: z.array(z.string()) })),
});

export type PromptResult = z.output<typeof promptResultSchema>;
export type Evaluation = z.output<typeof evaluationSchema> & {
  /** Set by `readEvaluations` if the run has been trained since. */
  staleWarning?: string;
};

export function usesEmbeddings({ embedder, equivalence }: Evaluation["setup"]): boolean {
  return Boolean(embedder || equivalence?.includes(", cosine > "));
}

export function getEvaluationDirectory(output: string, name = ""): string {
  return join(output, "eval", name);
}

/** Returns `stem`, numbered if another model's evaluations are there, and records that it is for `source`. */
export async function claimDefaultOutput(stem: string, source: unknown): Promise<string> {
  const [sourceId] = computeSourceIds([source]);
  const getRecordPath = (directory: string): string => getEvaluationDirectory(directory, SOURCE_FILE);
  const output = await chooseDefaultPath(stem, "", async (directory) => {
    // Release 0.1.0 stored no record, and its caches stay in use.
    const record = await readOptionalJson(getRecordPath(directory), sourceSchema);
    return !record || record.sourceId === sourceId;
  });
  await writeJson(getRecordPath(output), { version: 1, sourceId });
  return output;
}

/**
 * Writes a result and the benchmark's `files`, in which an array is JSONL. If any would replace other content, what is
 * there moves to a numbered directory, which is returned. `inputPaths` are never moved or replaced.
 */
export async function saveEvaluation(
  output: string,
  evaluation: Evaluation,
  files: Record<string, unknown>,
  inputPaths: readonly string[],
): Promise<string | undefined> {
  const directory = getEvaluationDirectory(output, evaluation.name);
  const texts = new Map<string, string>();
  let replacesContent = false;
  for (const [name, content] of Object.entries({ ...files, [RESULT_FILE]: evaluation })) {
    const path = join(directory, name);
    if (inputPaths.includes(path)) continue;
    const text = Array.isArray(content)
      ? content.map((row) => `${JSON.stringify(row)}\n`).join("")
      : `${JSON.stringify(content, null, 2)}\n`;
    texts.set(path, text);
    replacesContent ||= ((await readOptionalText(path)) ?? text) !== text;
  }
  const archiveDirectory = replacesContent ? await archiveFiles(directory, inputPaths) : undefined;
  for (const [path, text] of texts) await replaceFile(path, text);
  return archiveDirectory;
}

async function archiveFiles(directory: string, inputPaths: readonly string[]): Promise<string> {
  let archiveNumber = 1;
  while (existsSync(join(directory, `earlier-${archiveNumber}`))) archiveNumber++;
  const archiveDirectory = join(directory, `earlier-${archiveNumber}`);
  await mkdir(archiveDirectory);
  for (const entry of await readdir(directory, { withFileTypes: true })) {
    const path = join(directory, entry.name);
    if (entry.isFile()) await (inputPaths.includes(path) ? copyFile : rename)(path, join(archiveDirectory, entry.name));
  }
  return archiveDirectory;
}

/** The finished evaluations in a run directory or an output directory of `evaluate`, sorted by name. */
export async function readEvaluations(output: string): Promise<Evaluation[]> {
  const entries = await readdir(getEvaluationDirectory(output), { withFileTypes: true }).catch(() => []);
  const names = entries.flatMap((entry) => (entry.isDirectory() ? entry.name : [])).sort();
  const pendingReads = names.map((name) =>
    readOptionalJson(join(getEvaluationDirectory(output, name), RESULT_FILE), evaluationSchema),
  );
  const evaluations: Evaluation[] = (await Promise.all(pendingReads)).filter((evaluation) => evaluation !== undefined);
  for (const evaluation of evaluations) {
    const staleWarning = await describeStaleCheckpoint(output, evaluation.checkpoint);
    if (staleWarning) evaluation.staleWarning = staleWarning;
  }
  return evaluations;
}
