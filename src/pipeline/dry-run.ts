// Checks a recipe and estimates its time and memory. It reads the data and the model's headers, and writes no run.
import { existsSync } from "node:fs";
import type { DataSourceInput } from "../data/records/source.ts";
import { getPlannedAspects } from "../method/format.ts";
import { readModelConfig } from "../model/config/model-config.ts";
import type { StageName } from "../run/directory.ts";
import type { TeacherEstimate } from "../synthesis/estimate.ts";
import { loadUserMethod } from "../train/choose-method.ts";
import { loadColdStart, loadPrompts } from "../train/datasets.ts";
import { countSteps } from "../train/schedule.ts";
import { shouldBranch } from "../train/settings.ts";
import { mean } from "../util/numbers.ts";
import type { Config } from "./config/schema.ts";
import { estimateTeacher, getRunInputs } from "./data-stages.ts";
import { planRunMemory, type RunData } from "./memory-plan.ts";
import { validateUserModules } from "./preflight.ts";
import { loadRecipe, type RunOptions } from "./run.ts";
import { openRun, type RunContext } from "./run-context.ts";

export interface StageEstimate {
  rows: number;
  steps: number;
  /** Absent for a cluster. */
  seconds?: number;
}

export interface DryRun {
  config: Config;
  teacher?: TeacherEstimate;
  sft?: StageEstimate;
  rl?: StageEstimate;
  /** Bytes, on the local engine. */
  memory?: { peak: number; parts: Record<string, number> };
}

/** Measured on a CPU: the fraction of peak FLOPS that a pass reaches, attention and the adapter included. */
const FLOPS_UTILIZATION = 0.53;

/** `only` estimates one stage, as `sft` or `rl` would run it. */
export async function dryRun({ only, ...options }: RunOptions & { only?: StageName }): Promise<DryRun> {
  const config = await loadRecipe(options, only);
  await validateUserModules(config, options);
  const inputs = getRunInputs(config);
  const teacher = inputs.needsBuild ? await estimateTeacher(config, options) : undefined;
  const isAvailable = (source?: DataSourceInput): source is DataSourceInput =>
    source !== undefined && (typeof source !== "string" || !inputs.needsBuild || existsSync(source));

  await using context = await openRun(config, options);
  const { training } = context;
  const data: RunData = {
    coldStart: isAvailable(inputs.coldStart) ? (await loadColdStart(inputs.coldStart, training)).rows : undefined,
    prompts: isAvailable(inputs.prompts) ? (await loadPrompts(inputs.prompts, training)).rows : undefined,
  };
  for (const heldOut of [config.rl?.validation, config.rl && config.check]) {
    if (heldOut) await loadPrompts(heldOut.prompts, training);
  }
  function estimateStage(name: StageName, rows?: readonly unknown[]): StageEstimate | undefined {
    const settings = config[name];
    if (!settings || (only && only !== name)) return undefined;
    const rowCount = rows?.length ?? teacher?.rows ?? 0;
    const batchSize = "batchSize" in settings ? settings.batchSize : settings.promptsPerStep;
    return { rows: rowCount, steps: countSteps(rowCount, batchSize, settings) };
  }
  const sft = estimateStage("sft", data.coldStart);
  const rl = estimateStage("rl", data.prompts);
  if (config.engine !== "local") return { config, teacher, sft, rl };

  const { peak, parts } = await planRunMemory(context, data, only);
  const stepSeconds = await estimateStepSeconds(context, data);
  if (sft) sft.seconds = sft.steps * stepSeconds.sft;
  if (rl) rl.seconds = rl.steps * stepSeconds.rl;
  return { config, teacher, sft, rl, memory: { peak, parts } };
}

/** Approximate. It assumes the cold start's mean response length or, without that data, half of the token limit. */
async function estimateStepSeconds(context: RunContext, { coldStart }: RunData): Promise<Record<StageName, number>> {
  const { sft, rl, tuning, limits, format } = context.config;
  const { spec, metadata } = context.training;
  const { registry, userFunctions } = context.scoring;
  const model = await readModelConfig(spec.directory, metadata.readerVersion);
  const responseLength = coldStart ? mean(coldStart.map(({ trained }) => trained.length)) : limits.responseTokens / 2;
  const layerRowCount = 3 * model.intermediateSize + 2 * (model.headCount + model.kvHeadCount) * model.headDim;
  const parameterCount = model.hiddenSize * (model.vocabSize + model.layerCount * layerRowCount);
  const speed = await (await registry.getLocalEngine()).backend.measureSpeed();
  // Per token.
  const forwardFlops = 2 * (parameterCount + model.layerCount * model.headCount * model.headDim * responseLength);
  const forwardSeconds = forwardFlops / (FLOPS_UTILIZATION * speed.gigaflops * 1e9);
  const trainingSeconds = (tuning.mode === "full" ? 3 : 2) * forwardSeconds;
  const sftSeconds = (sft?.batchSize ?? 0) * responseLength * trainingSeconds;
  if (!rl) return { sft: sftSeconds, rl: 0 };

  const { branchFactor, perParent = branchFactor / rl.groupSize, aspectTokens } = rl.branching;
  const planLength = shouldBranch(rl, await loadUserMethod(userFunctions, rl))
    ? Math.min(responseLength / 4, getPlannedAspects(format).length * aspectTokens)
    : 0;
  const trainedTokenCount = rl.promptsPerStep * rl.groupSize * responseLength;
  const sampledTokenCount = trainedTokenCount + rl.promptsPerStep * rl.groupSize * (perParent - 1) * planLength;
  const memorySeconds = (Math.ceil(rl.promptsPerStep / 4) * responseLength * parameterCount) / speed.weightsPerSecond;
  // The reference policy and the scorer each add one forward pass.
  const updateSeconds = trainedTokenCount * (2 * forwardSeconds + rl.passes * trainingSeconds);
  return { sft: sftSeconds, rl: sampledTokenCount * forwardSeconds + memorySeconds + updateSeconds };
}
