// Runs one evaluation: generates or reads answers, scores them, measures their diversity and saves the result.
import { existsSync } from "node:fs";
import { basename, join, relative } from "node:path";
import { isDeepStrictEqual } from "node:util";
import type { z } from "zod";
import { computeLexicalDiversity, EAD_SETTINGS } from "../metrics/lexical.ts";
import { RUN_FILE } from "../model/checkpoint/metadata.ts";
import { ModelRegistry } from "../registry/model-registry.ts";
import type { RegistryOptions } from "../registry/types.ts";
import { identifyModel } from "../registry/weights-identity.ts";
import { omitNonFinite } from "../run/metrics.ts";
import {
  DEFAULT_EMBEDDER,
  isServer,
  type ModelSettings,
  modelSchema,
  omitDevices,
  toLocalModel,
} from "../scoring/settings.ts";
import type { Scorer } from "../scoring/types.ts";
import { FormatError, getErrorMessage, InputError, SettingError, wrapInputError } from "../util/errors.ts";
import { resolveUserPath } from "../util/files.ts";
import type { JobOptions } from "../util/progress.ts";
import { validate } from "../util/validation.ts";
import { arenaHard } from "./benchmarks/arena-hard.ts";
import type { Benchmark, Entry } from "./benchmarks/benchmark.ts";
import { creativeWriting } from "./benchmarks/creative-writing.ts";
import { customBenchmark } from "./benchmarks/custom.ts";
import { noveltyBench } from "./benchmarks/novelty-bench.ts";
import { writingBench } from "./benchmarks/writing-bench.ts";
import type { EvaluationContext } from "./harness/context.ts";
import { createDraftGenerator, type EvalSampling, type GenerateDrafts, openDraftSampler } from "./harness/drafts.ts";
import { computeEmbeddingDiversity, partitionAnswers } from "./harness/group-metrics.ts";
import { createJudge } from "./harness/judge.ts";
import { EvaluationReport } from "./harness/report.ts";
import { openResultCache } from "./harness/result-cache.ts";
import {
  claimDefaultOutput,
  type Evaluation,
  getEvaluationDirectory,
  saveEvaluation,
  usesEmbeddings,
} from "./harness/results.ts";
import { identifyLastCheckpoint } from "./harness/run-checkpoint.ts";
import { createScheduler, subsample } from "./harness/scheduler.ts";
import { createScoreAnswers, openCachedScorer } from "./harness/scoring.ts";
import { type EvalInput, type EvalSettings, evalSchema, findSettingsError } from "./harness/settings.ts";
import { summarizeModels } from "./summary.ts";

const BENCHMARKS: Record<EvalSettings["benchmark"], Benchmark<Entry>> = {
  "writing-bench": writingBench,
  "creative-writing": creativeWriting,
  "arena-hard": arenaHard,
  "novelty-bench": noveltyBench,
  custom: customBenchmark,
};

const PAPER_SAMPLING: EvalSampling = { temperature: 0.7, topP: 0.8, maxTokens: 4096 };
const EXAMPLE_PROMPT_COUNT = 4;
const EXAMPLE_ANSWER_COUNT = 4;

export interface EvaluateOptions extends EvalInput, JobOptions, Pick<RegistryOptions, "local"> {
  /** A run, a hub id, a directory or a server. With `from`, selects one model of files that contain several. */
  model?: z.input<typeof modelSchema>;
  /** Files in the benchmark's own format: answers, judgments or both. */
  from?: string | readonly string[];
  /** Default: the run directory, else evals/MODEL. If no model is needed to score `from`, the default saves nothing. */
  output?: string;
}

export interface EvaluateResult extends Evaluation {
  /** The directory to pass to `compare`. */
  output?: string;
}

interface ScorerOverrides {
  /** The default model of a fluency scorer. */
  baseModel?: string;
  /** Replaces `settings.quality`. Its scores are not cached, and the caller closes it. */
  scorer?: Scorer;
}

interface EvaluationJob extends ScorerOverrides {
  /** Absent when the answers come from `inputPaths`. */
  model?: ModelSettings;
  name: string;
  inputPaths: readonly string[];
  output?: string;
}

export async function evaluate(options: EvaluateOptions): Promise<EvaluateResult> {
  const { signal, onProgress, local, model: modelOption, from = [], output: outputOption, ...evalOptions } = options;
  const settings = validate(evalOptions, evalSchema, "eval");
  const model = validate(modelOption, modelSchema.optional(), "model");
  const inputPaths = [from].flat().map(resolveUserPath);
  const [inputPath] = inputPaths;
  if (!model && !inputPath) throw new SettingError("give a model to test (model), or a file to score (from)");
  const settingsError = findSettingsError(settings, !inputPath);
  if (settingsError) throw new SettingError(settingsError);

  const localName = model && !isServer(model) ? toLocalModel(model).model : "";
  const modelPath = localName && !inputPath && existsSync(resolveUserPath(localName)) && resolveUserPath(localName);
  const name = modelPath || (isServer(model) ? (model.model ?? new URL(model.url).host) : localName);
  async function chooseDefaultOutput(): Promise<string | undefined> {
    const { judge, quality, embedder, equivalence } = settings;
    if (inputPath && !(judge || quality || embedder || equivalence)) return undefined;
    if (modelPath && existsSync(join(modelPath, RUN_FILE))) return modelPath;
    const label = modelPath ? relative(".", modelPath) : name || basename(inputPath);
    const source = inputPath ? [inputPath, name] : [name, isServer(model) ? new URL(model.url).origin : undefined];
    return claimDefaultOutput(join("evals", slugify(label)), source);
  }
  const outputPath = outputOption ?? (await chooseDefaultOutput());
  const output = outputPath && resolveUserPath(outputPath);
  const cache = output && join(output, "replies.jsonl");
  await using registry = new ModelRegistry({ signal, onProgress, local, cache });
  return await runEvaluation(registry, settings, { model: inputPath ? undefined : model, name, inputPaths, output });
}

const slugify = (name: string): string => name.replace(/[^\p{L}\p{N}_.]+/gu, "-").replace(/^[-.]+/, "") || "model";

/** `evaluate` with the caller's `registry`, so that a run reuses the models that it has opened. */
export async function runEvaluation(
  registry: ModelRegistry,
  settings: EvalSettings,
  job: EvaluationJob,
): Promise<EvaluateResult> {
  const { model, inputPaths, output } = job;
  const benchmark = BENCHMARKS[settings.benchmark];
  const isRunDirectory = output && model && !isServer(model) && resolveUserPath(toLocalModel(model).model) === output;
  const checkpoint = isRunDirectory ? await identifyLastCheckpoint(output) : undefined;
  const embedder = settings.embedder ?? (model && settings.samples > 1 ? DEFAULT_EMBEDDER : false);
  const context = await openContext(registry, { ...settings, embedder }, job);
  const { cache, report, signal } = context;
  report.model = job.name;

  let entries: Entry[];
  let onFinished: (() => void) | undefined;
  if (model) {
    const sampling = chooseSampling(settings, benchmark, report);
    const sampler = await openDraftSampler(registry, cache, model, sampling, settings.benchmark);
    onFinished = sampler.onFinished;
    const generateDrafts = createDraftGenerator(sampler.sampleDraft, settings, report, signal);
    const questions = subsample(await benchmark.listQuestions(context), settings.limit);
    entries = await context.mapPrompts("Writing", questions, (question) =>
      benchmark.generateEntry(question, generateDrafts),
    );
  } else {
    entries = subsample(await benchmark.read(context, inputPaths), settings.limit);
  }
  if (entries.length === 0) throw new FormatError(`${inputPaths.join(", ") || settings.benchmark}: there are no rows`);
  report.model ||= basename(inputPaths[0]);
  const { perPrompt, files, breakdown = {} } = await benchmark.score(context, entries);
  const diversity = await measureDiversity(context, entries);
  for (const [i, result] of perPrompt.entries()) result.values = omitNonFinite({ ...result.values, ...diversity[i] });
  if (diversity.some((values) => "ead" in values)) report.setup.ead = EAD_SETTINGS;
  if (usesEmbeddings(report.setup)) report.setup.embedderInput = "complete texts";
  addLeaderboardCaveats(report, benchmark, entries.length, settings.judgeTokens);

  const evaluation: Evaluation = {
    version: 1,
    name: settings.name ?? settings.benchmark,
    benchmark: settings.benchmark,
    model: report.model,
    ...(checkpoint && { checkpoint }),
    setup: report.setup,
    metrics: summarizeModels([{ model: report.model, perPrompt }])[0].metrics,
    breakdown: omitNonFinite(breakdown),
    counts: { prompts: entries.length, ...report.counts },
    failures: report.failures,
    caveats: [...report.caveats],
    perPrompt,
    examples: entries.slice(0, EXAMPLE_PROMPT_COUNT).flatMap(({ id, prompt, answers }) => {
      if (!prompt || answers.length === 0) return [];
      return { id, prompt: prompt.instruction, answers: answers.slice(0, EXAMPLE_ANSWER_COUNT) };
    }),
  };
  if (!output) return evaluation;
  if (model)
    files["samples.jsonl"] = entries.map(({ id, prompt, answers }) => ({ id, prompt: prompt?.instruction, answers }));
  const archiveDirectory = await saveEvaluation(output, evaluation, files, inputPaths);
  if (archiveDirectory) {
    const message = `An earlier result named ${evaluation.name} was moved to ${archiveDirectory}. To compare both, give each a name.`;
    context.onProgress?.({ type: "warning", message });
  }
  onFinished?.();
  return { ...evaluation, output };
}

/**
 * Opens an evaluation's models and files without sampling, and throws what the evaluation would. With `checkPrompts`,
 * it also throws if an embedder cannot tokenize a prompt.
 */
export async function validateEvaluation(
  registry: ModelRegistry,
  settings: EvalSettings,
  { checkPrompts, ...overrides }: ScorerOverrides & { checkPrompts: boolean },
): Promise<void> {
  const { embedder, equivalence } = settings;
  const benchmark = BENCHMARKS[settings.benchmark];
  const questions = await benchmark.listQuestions(await openContext(registry, settings, overrides));
  if (!checkPrompts) return;
  const embedders = [embedder || [], equivalence?.type === "embedding" ? equivalence.model : []].flat();
  const { signal, mapPrompts } = createScheduler({ signal: registry.options.signal });
  const checkPrompt: GenerateDrafts = async ({ instruction }) => {
    for (const model of embedders) await (await registry.openEmbedder(model)).assertReadable([instruction], signal);
    return [{ answer: "" }];
  };
  await mapPrompts("", subsample(questions, settings.limit), (question) =>
    benchmark.generateEntry(question, checkPrompt),
  );
}

/** Opens every model that `settings` names, so that a failure comes before generation and not hours into it. */
async function openContext(
  registry: ModelRegistry,
  settings: EvalSettings,
  { output, baseModel, scorer }: ScorerOverrides & { output?: string },
): Promise<EvaluationContext> {
  const cachePath = output && join(getEvaluationDirectory(output), "cache.jsonl");
  const cache = await registry.getOrOpen(["result cache", cachePath], () => openResultCache(cachePath));
  const report = new EvaluationReport();
  const { signal, mapPrompts } = createScheduler(registry.options);
  const { quality, embedder, equivalence, judgeTokens } = settings;
  const judge = settings.judge
    ? createJudge(await registry.openChat(settings.judge), report, signal, judgeTokens)
    : undefined;
  const qualityScorer = scorer ?? (quality && (await openCachedScorer(registry, cache, quality, baseModel)));
  const scoreQuality = qualityScorer && createScoreAnswers(qualityScorer, report, signal);
  if (embedder) report.setup.embedder = await loadEmbedder(registry, embedder);
  if (equivalence) report.setup.equivalence = (await registry.openEquivalence(equivalence)).name;
  const { onProgress } = registry.options;
  return { settings, registry, cache, report, signal, mapPrompts, onProgress, judge, scoreQuality };
}

/** Returns the embedder's name. It is usually the default, so an error explains its purpose and how to disable it. */
async function loadEmbedder(registry: ModelRegistry, embedder: ModelSettings): Promise<string> {
  try {
    return (await registry.openEmbedder(embedder)).name;
  } catch (cause) {
    registry.options.signal?.throwIfAborted();
    const advice = "Name another with --embedder, or leave Emb out with --no-embedder (embedder: false)";
    const message = `The embedder for Emb failed to load: ${getErrorMessage(cause)}\n${advice}`;
    throw cause instanceof InputError ? wrapInputError(cause, message) : new Error(message, { cause });
  }
}

function chooseSampling(settings: EvalSettings, benchmark: Benchmark<Entry>, report: EvaluationReport): EvalSampling {
  const { protocol, temperature, topP, maxTokens, samples } = settings;
  const defaults = (protocol === "benchmark" ? benchmark.sampling : benchmark.paperSampling) ?? PAPER_SAMPLING;
  const sampling = { ...defaults, ...omitNonFinite({ temperature, topP, maxTokens }) };
  Object.assign(report.setup, { sampling: formatSampling(sampling), samples: `${samples}` });
  if (benchmark.sampling && !isDeepStrictEqual(benchmark.sampling, sampling)) {
    report.caveats.add(`The leaderboard samples with ${formatSampling(benchmark.sampling)}.`);
  }
  return sampling;
}

function formatSampling(sampling: EvalSampling): string {
  const settings = Object.entries(sampling).map(([name, value]) => `${name} ${value}`);
  return settings.join(", ");
}

function measureDiversity(context: EvaluationContext, entries: readonly Entry[]): Promise<Record<string, number>[]> {
  const { registry, cache, signal, mapPrompts } = context;
  const { embedder, equivalence, benchmark } = context.settings;
  let weightsId: Promise<string | undefined> | undefined;
  return mapPrompts("Measuring diversity", entries, async ({ prompt = { instruction: "" }, answers }) => {
    const values: Record<string, number> = { ...computeLexicalDiversity(answers) };
    if (answers.length < 2) return { words: values.words };
    if (embedder) {
      const model = await registry.openEmbedder(embedder);
      weightsId ??= identifyModel(registry, embedder, "embedder");
      const key = ["emb, complete texts", omitDevices(embedder), model.name, await weightsId, answers];
      values.emb = await cache.getOrCompute(key, () => computeEmbeddingDiversity(model, answers, signal, prompt));
    }
    // NoveltyBench reports the class count of its first ten samples as `distinct`.
    if (equivalence && benchmark !== "novelty-bench") {
      const classes = await partitionAnswers(await registry.openEquivalence(equivalence), { prompt, answers }, signal);
      values.classes = new Set(classes).size;
    }
    return values;
  });
}

function addLeaderboardCaveats(
  { caveats, setup, counts, failedGenerationCount }: EvaluationReport,
  { leaderboard }: Benchmark<Entry>,
  promptCount: number,
  judgeTokens?: number,
): void {
  if (!leaderboard) return;
  const { judge } = leaderboard;
  if (promptCount !== leaderboard.promptCount)
    caveats.add(`It covers ${promptCount} prompts, and the leaderboard ${leaderboard.promptCount}.`);
  if (judge && !setup.judge) caveats.add(`The file does not name its judge; the leaderboard's is ${judge.name}.`);
  else if (judge && !judge.pattern.test(setup.judge)) caveats.add(`The judge is ${setup.judge}, not ${judge.name}.`);
  if (failedGenerationCount > 0) caveats.add("The model could not be asked for some drafts, and they are left out.");
  if (counts.failedJudgments > 0) caveats.add("Some judgments failed and are left out.");
  if (judgeTokens) caveats.add(`Judgments were limited to ${judgeTokens} tokens.`);
}
