// Synthesis and filtering as stages of a run. Their output is not regenerated once training has started on it.
import { existsSync } from "node:fs";
import { readFile } from "node:fs/promises";
import { basename, join } from "node:path";
import type { DataSourceInput } from "../data/records/source.ts";
import { normalizeDraft } from "../method/answers.ts";
import type { Prompt } from "../method/prompt.ts";
import { computeFingerprint, computeWeightsId } from "../model/checkpoint/fingerprint.ts";
import { type Checkpoint, findCheckpoint, type LocatedModel } from "../model/checkpoint/metadata.ts";
import { identifyScorer } from "../registry/weights-identity.ts";
import { RolloutGenerator } from "../rollout/generator.ts";
import { findResumeCheckpoint } from "../run/checkpoint-recovery.ts";
import { getRunPaths } from "../run/directory.ts";
import { omitDevices } from "../scoring/settings.ts";
import type { Scorer } from "../scoring/types.ts";
import {
  type BuildResult,
  type BuildSettings,
  buildColdStart,
  COLD_START_FILE,
  createBuildResult,
  readBuild,
  scanSources,
} from "../synthesis/build.ts";
import type { TeacherEstimate } from "../synthesis/estimate.ts";
import { type FilterResult, filterPrompts, PROMPTS_FILE } from "../synthesis/filter.ts";
import { dataSchema, filterSchema } from "../synthesis/settings.ts";
import { openQualityScorer, type ScoringContext } from "../train/choose-method.ts";
import { type Dataset, loadPrompts } from "../train/datasets.ts";
import { scoreDrafts } from "../train/rollouts.ts";
import { makeDisposable } from "../util/disposable.ts";
import type { JobOptions } from "../util/progress.ts";
import { deriveSeed } from "../util/random.ts";
import type { DataConfig } from "./config/schema.ts";
import { assertResumeCompatible } from "./resume-settings.ts";
import type { RunContext } from "./run-context.ts";

/** The build stage's output file; undefined if the config has no build stage. */
function getBuildOutput({ data, output }: DataConfig): string | undefined {
  return data?.sources && join(getRunPaths(output).data, COLD_START_FILE);
}

/** The prompts that the filter selects from. */
export function getFilterSource(config: DataConfig): DataSourceInput | undefined {
  return config.data?.filter?.prompts ?? config.sft?.data ?? getBuildOutput(config);
}

export interface RunInputs {
  coldStart?: DataSourceInput;
  /** Before the filter. */
  prompts?: DataSourceInput;
  needsBuild: boolean;
  needsFilter: boolean;
}

/** What a run trains on. `sft.data` and `rl.prompts` replace the stage that would generate them. */
export function getRunInputs(config: DataConfig): RunInputs {
  const { data, sft, rl } = config;
  const buildOutput = getBuildOutput(config);
  const coldStart = sft && (sft.data ?? buildOutput);
  const prompts = rl && (rl.prompts ?? getFilterSource(config));
  const needsBuild = buildOutput !== undefined && [coldStart, prompts].includes(buildOutput);
  return { coldStart, prompts, needsBuild, needsFilter: Boolean(data?.filter && rl && !rl.prompts) };
}

function getBuildSettings({ data, format, seed, output }: DataConfig): BuildSettings {
  return { ...(data ?? dataSchema.parse({})), format, seed, directory: getRunPaths(output).data };
}

/** The caller holds the run's lock. */
export async function runBuildStage(config: DataConfig, { signal, onProgress }: JobOptions): Promise<BuildResult> {
  const build = getBuildSettings(config);
  const { directory, teacher, cache, filter, sources, exclude, ...settings } = build;
  const stripDirectories = (list: BuildSettings["sources"]): unknown =>
    list?.map((source) => ({ ...source, path: basename(source.path) }));
  const resumeSettings = {
    data: { ...settings, sources: stripDirectories(sources), exclude: stripDirectories(exclude) },
  };
  const inUse = await findBuildInUse(config);
  await assertResumeCompatible(getRunPaths(config.output).dataSettings, config, resumeSettings, inUse !== undefined);
  if (!inUse) return buildColdStart(build, { signal, onProgress, local: { ...config.local, device: config.device } });
  onProgress?.({ type: "info", message: `Training has begun on ${inUse.file}, so the sources are not read again` });
  return inUse;
}

/** The stored build, if the run has a checkpoint. */
async function findBuildInUse({ output }: DataConfig): Promise<BuildResult | undefined> {
  const dataDirectory = getRunPaths(output).data;
  const record = (await findResumeCheckpoint(output)) && (await readBuild(dataDirectory));
  return record && createBuildResult(dataDirectory, record);
}

/** The teacher usage that the build needs, which is zero if it is finished. Reads the sources, and writes nothing. */
export async function estimateTeacher(config: DataConfig, options: JobOptions = {}): Promise<TeacherEstimate> {
  const zeroUsage = { calls: 0, promptTokens: 0, completionTokens: 0 };
  const inUse = await findBuildInUse(config);
  if (inUse) return { rows: inUse.rows, ...zeroUsage };
  const { estimate, finished } = await scanSources(getBuildSettings(config), options);
  return finished ? { rows: finished.rows, ...zeroUsage } : estimate;
}

interface FilterPolicy {
  model: LocatedModel;
  /** Called only if some prompt has no cached scores. */
  openGenerator(): Promise<RolloutGenerator>;
}

export async function runFilterStage(
  config: DataConfig,
  scoring: ScoringContext,
  prompts: readonly Prompt[],
  { model, openGenerator }: FilterPolicy,
): Promise<FilterResult> {
  const { registry } = scoring;
  const { quality } = scoring.userFunctions;
  const { options } = registry;
  const { samples, temperature } = config.data?.filter ?? filterSchema.parse({});
  const sampling = { temperature, maxTokens: config.limits.responseTokens };
  const scorerIdentity = quality ? `${quality}` : [omitDevices(config.quality), await readScorerModule(config)];
  const identity = [await computeFingerprint(model), scorerIdentity, samples, sampling, config.seed];
  // Release 0.1.0 scored the think block of a model without a checkpoint as part of its answer.
  if (!model.checkpoint) identity.push("answer only");
  const scorerId = quality ? "" : await identifyScorer(registry, config.quality);
  const weightsId = `${await computeWeightsId(model, options.signal)} ${scorerId}`;
  const sources = [getFilterSource(config) ?? []].flat();
  let modelsPromise: Promise<{ scorer: Scorer; generator: RolloutGenerator }> | undefined;
  async function scorePrompt(prompt: Prompt, signal: AbortSignal): Promise<(number | undefined)[]> {
    modelsPromise ??= openQualityScorer(scoring).then(async (scorer) => ({ scorer, generator: await openGenerator() }));
    const { scorer, generator } = await modelsPromise;
    const seed = deriveSeed(config.seed, "filter", JSON.stringify(prompt));
    const drafts = await generator.sample(prompt, samples, { ...sampling, seed, signal });
    const wellFormedDrafts = drafts.map(normalizeDraft).filter(({ problem }) => !problem);
    return scoreDrafts(scorer, prompt, wellFormedDrafts, signal);
  }
  const { resolveTarget } = await import("../engine/local/open-backend.ts");
  const isOnCuda =
    config.engine === "local" && resolveTarget({ ...config.local, device: config.device }).device.startsWith("cuda");
  const concurrency = isOnCuda ? 128 : undefined;
  return filterPrompts(
    { directory: getRunPaths(config.output).data, prompts, sources, identity, weightsId, concurrency, scorePrompt },
    options,
  );
}

/** The source is part of the cache key. A read error is ignored here, and reported when the scorer is opened. */
async function readScorerModule({ quality }: DataConfig): Promise<string | undefined> {
  return quality.type === "module" ? readFile(quality.path, "utf8").catch(() => undefined) : undefined;
}

/** The prompts that RL trains on. `start` is the cold-started model. */
export async function loadFilteredPrompts(
  { config, training, scoring }: RunContext,
  candidates: Dataset<Prompt>,
  start?: Checkpoint,
): Promise<Dataset<Prompt>> {
  const { paths, engine, spec, renderer, onProgress } = training;
  const file = join(paths.data, PROMPTS_FILE);
  const isInUse = existsSync(file) && (await findCheckpoint(paths.rl)) !== undefined;
  const settings = {
    data: { filter: { ...config.data?.filter, prompts: undefined } },
    "digest of the prompts": candidates.digest,
  };
  await assertResumeCompatible(paths.filterSettings, config, settings, isInUse);
  if (!isInUse) {
    // The sampler is closed before RL loads its own weights.
    await using resources = new AsyncDisposableStack();
    async function openGenerator(): Promise<RolloutGenerator> {
      const sampler = await engine.openSampler({ ...spec, checkpoint: start?.directory });
      return new RolloutGenerator(resources.use(makeDisposable(sampler)), renderer);
    }
    const model = { directory: spec.directory, pinnedName: spec.name, checkpoint: start };
    const { kept, prompts } = await runFilterStage(config, scoring, candidates.rows, { model, openGenerator });
    onProgress?.({ type: "info", message: `The filter kept ${kept} of ${prompts} prompts` });
  }
  return loadPrompts(file, training);
}
