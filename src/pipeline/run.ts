// Runs a recipe's stages in order. Each stage resumes from its last checkpoint, and a finished stage is skipped.
import { type ExecutionLimits, executionLimitsSchema, getResumeLimits } from "../engine/local/settings.ts";
import { listIgnoredSettings } from "../engine/tinker/profiles.ts";
import { findCheckpoint } from "../model/checkpoint/metadata.ts";
import { recoverRun } from "../run/checkpoint-recovery.ts";
import { type StageName, withRunLock, writeRunRecord } from "../run/directory.ts";
import type { UserFunctions } from "../train/choose-method.ts";
import { loadColdStart, loadPrompts } from "../train/datasets.ts";
import { type CheckResult, compareOnHeldOut } from "../train/held-out-comparison.ts";
import { runRlStage } from "../train/rl.ts";
import { runSftStage } from "../train/sft.ts";
import { SettingError } from "../util/errors.ts";
import type { JobOptions } from "../util/progress.ts";
import { validateContent } from "../util/validation.ts";
import { type ConfigSource, loadConfig } from "./config/load.ts";
import type { Config } from "./config/schema.ts";
import { getRunInputs, loadFilteredPrompts, runBuildStage } from "./data-stages.ts";
import { type EvaluationSummary, evaluateRun } from "./eval-stage.ts";
import { planRunMemory } from "./memory-plan.ts";
import { runPreflightChecks, validateUserModules } from "./preflight.ts";
import { retryOnServerRestart } from "./restarts.ts";
import { openRun, type RunContext } from "./run-context.ts";

export interface RunOptions extends JobOptions, UserFunctions {
  config: ConfigSource;
  /** Such as "rl.steps=100". */
  overrides?: readonly string[];
}

export interface RunResult {
  /** The run directory, which `write`, `eval` and `export` take as a model. */
  output: string;
  /** The last checkpoint of each stage. */
  sft?: string;
  rl?: string;
  /** The checkpoint with the highest reward in `rl.validation`. */
  best?: string;
  /** Quality and diversity on held-out prompts, before and after RL. */
  check?: CheckResult;
  evaluations?: EvaluationSummary[];
}

export function run(options: RunOptions): Promise<RunResult> {
  return runRecipe(options);
}

/** The cold start alone. */
export function sft(options: RunOptions): Promise<RunResult> {
  return runRecipe(options, "sft");
}

/** RL alone, from the run's cold start or from the run that `model` names. */
export function rl(options: RunOptions): Promise<RunResult> {
  return runRecipe(options, "rl");
}

export async function loadRecipe(options: RunOptions, selectedStage?: StageName): Promise<Config> {
  const config = await loadConfig(options.config, options.overrides);
  if (selectedStage && !config[selectedStage]) throw new SettingError(`The config has no ${selectedStage} section`);
  return config;
}

async function runRecipe(options: RunOptions, selectedStage?: StageName): Promise<RunResult> {
  const config = await loadRecipe(options, selectedStage);
  return withRunLock(config.output, options, async (signal) => {
    const jobOptions = { ...options, signal };
    if (config.engine === "tinker" && config.tinker) {
      for (const message of listIgnoredSettings(config.tinker, config))
        options.onProgress?.({ type: "warning", message });
    }
    await recoverRun(config.output, jobOptions);
    if (getRunInputs(config).needsBuild) await runBuildStage(config, jobOptions);
    return retryOnServerRestart(config.output, options, async () => {
      await using context = await openRun(config, jobOptions);
      return await runStages(context, selectedStage);
    });
  });
}

async function runStages(context: RunContext, selectedStage?: StageName): Promise<RunResult> {
  const { config, training, scoring } = context;
  const { sft, rl, check } = config;
  const result: RunResult = { output: config.output };
  // Read all data first, so that an invalid file is reported before hours of training.
  const inputs = getRunInputs(config);
  const examples = inputs.coldStart ? await loadColdStart(inputs.coldStart, training) : undefined;
  const prompts = inputs.prompts ? await loadPrompts(inputs.prompts, training) : undefined;
  if (rl?.validation) await loadPrompts(rl.validation.prompts, { ...training, onProgress: undefined });
  await validateUserModules(config, scoring.userFunctions);
  const heldOutPrompts = check && rl && !selectedStage ? await loadPrompts(check.prompts, training) : undefined;

  const data = { coldStart: examples?.rows, prompts: prompts?.rows };
  const plannedLimits =
    config.engine === "local" ? (await planRunMemory(context, data, selectedStage)).limits : undefined;
  await applyExecutionLimits(context, sft ? "sft" : "rl", plannedLimits);
  await runPreflightChecks(context, [...(prompts?.rows ?? []), ...(heldOutPrompts?.rows ?? [])], selectedStage);

  let startCheckpoint = context.start;
  if (sft && examples) {
    startCheckpoint = await runSftStage(training, sft, examples, {
      start: startCheckpoint,
      requireFinished: selectedStage === "rl",
    });
    result.sft = startCheckpoint.directory;
  }
  if (rl && prompts && selectedStage !== "sft") {
    await applyExecutionLimits(context, "rl", plannedLimits);
    const trainingPrompts = inputs.needsFilter ? await loadFilteredPrompts(context, prompts, startCheckpoint) : prompts;
    const rlCheckpoint = await runRlStage(training, scoring, rl, trainingPrompts, startCheckpoint);
    result.rl = rlCheckpoint.directory;
    result.best = (await findCheckpoint(training.paths.best))?.directory;
    if (check && heldOutPrompts) {
      const comparison = { rl, settings: check, prompts: heldOutPrompts };
      result.check = await compareOnHeldOut(training, scoring, comparison, {
        before: startCheckpoint,
        after: rlCheckpoint,
      });
    }
  }
  if (config.eval && !selectedStage) result.evaluations = await evaluateRun(config, scoring);
  return result;
}

/** Execution limits affect floating-point rounding, so a stage that has a checkpoint keeps those in run.json. */
async function applyExecutionLimits(
  context: RunContext,
  stage: StageName,
  plannedLimits?: ExecutionLimits,
): Promise<void> {
  const { record, scoring } = context;
  const { paths } = context.training;
  const hasStoredLimits = (await findCheckpoint(paths[stage])) && record.sizes;
  if (plannedLimits) {
    const engine = await scoring.registry.getLocalEngine();
    const storedLimits =
      hasStoredLimits && validateContent(record.sizes, executionLimitsSchema, `${paths.record}: sizes`);
    engine.setLimits(storedLimits ? getResumeLimits(storedLimits, plannedLimits) : plannedLimits);
  }
  if (!hasStoredLimits) await writeRunRecord(paths.root, { ...record, sizes: plannedLimits });
}
