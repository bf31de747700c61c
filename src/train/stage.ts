// The training loop that the cold start and RL share: resuming, metrics, progress and checkpoints.
import type { Policy, PolicySpec } from "../engine/types.ts";
import { type Checkpoint, findCheckpoint } from "../model/checkpoint/metadata.ts";
import { recoverStage } from "../run/checkpoint-recovery.ts";
import { saveCheckpoint } from "../run/checkpoints.ts";
import { type Metrics, omitNonFinite, openMetrics } from "../run/metrics.ts";
import { makeDisposable } from "../util/disposable.ts";
import { ConflictError } from "../util/errors.ts";
import type { JobOptions } from "../util/progress.ts";
import type { StageDefinition, TrainingContext } from "./context.ts";

/** Runs the one-based `step` and returns its metrics. If it is aborted, the weights are unchanged. */
export type StepFunction = (step: number) => Promise<Record<string, number | undefined>>;

interface TrainingStage extends StageDefinition, Pick<PolicySpec, "reference"> {
  prepare(policy: Policy, completedSteps: number): Promise<StepFunction>;
}

const STAGE_TITLES = { sft: "Cold start", rl: "RL" };
const PROGRESS_METRICS = { sft: ["loss"], rl: ["reward", "quality", "ead", "well_formed", "kl"] };

/** Resumes from the stage's last checkpoint, if any, and returns the final checkpoint. */
export async function runStage(context: TrainingContext, stage: TrainingStage): Promise<Checkpoint> {
  const { engine, spec, hooks, signal, onProgress } = context;
  const { name, settings, stepCount, reference } = stage;
  const directory = context.paths[name];
  const task = STAGE_TITLES[name];
  let latest = await findCheckpoint(directory);
  await hooks.onStageOpen(stage, latest !== undefined);
  if (latest && latest.metadata.step > stepCount) {
    throw new ConflictError(
      `${directory} is at step ${latest.metadata.step}, past the ${stepCount} that the config sets`,
    );
  }
  if (latest?.metadata.step === stepCount) return latest;
  // `recoverRun` has verified only the weights: a finished stage does not need its optimizer state.
  await recoverStage(directory, { includeOptimizer: true, signal, onProgress });
  latest = await findCheckpoint(directory);
  const resume = latest !== undefined;
  let completedSteps = latest?.metadata.step ?? 0;
  await hooks.onTrainingStart(name, resume);
  if (resume) onProgress?.({ type: "info", message: `${task}: resuming after step ${completedSteps}` });

  const metricsLog = await openMetrics(directory, completedSteps);
  const checkpoint = (latest ?? stage.start)?.directory;
  await using policy = makeDisposable(await engine.openPolicy({ ...spec, checkpoint, resume, reference }));
  let hasUnsavedSteps = false;
  // The weights can still be saved after a failure that precedes a step's first update, such as running out of memory.
  let hasPartialUpdate = false;
  const applyUpdate = policy.step.bind(policy);
  policy.step = (options) => {
    hasPartialUpdate = true;
    return applyUpdate(options);
  };
  async function savePolicy(): Promise<void> {
    hasUnsavedSteps = false;
    const metadata = { ...context.metadata, step: completedSteps, steps: stepCount };
    await metricsLog.sync();
    latest = { directory: await saveCheckpoint(directory, policy, metadata, settings.keepCheckpoints), metadata };
  }
  function reportProgress(row: Metrics = {}): void {
    const metrics = omitNonFinite(Object.fromEntries(PROGRESS_METRICS[name].map((key) => [key, row[key]])));
    onProgress?.({ type: "progress", task, done: completedSteps, total: stepCount, unit: "steps", metrics });
  }

  try {
    const runStep = await stage.prepare(policy, completedSteps);
    reportProgress();
    while (completedSteps < stepCount) {
      signal?.throwIfAborted();
      const startTime = performance.now();
      const metrics = omitNonFinite(await runStep(completedSteps + 1));
      hasPartialUpdate = false;
      completedSteps++;
      const row = { step: completedSteps, ...metrics, step_time: (performance.now() - startTime) / 1000 };
      await metricsLog.add(row);
      hasUnsavedSteps = true;
      if (completedSteps % settings.saveEvery === 0 || completedSteps === stepCount) await savePolicy();
      reportProgress(row);
    }
    return latest as Checkpoint;
  } catch (error) {
    // Save the completed steps after any error, unless another process has taken the run's lock.
    const areWeightsConsistent = !hasPartialUpdate || error === signal?.reason;
    if (hasUnsavedSteps && areWeightsConsistent && signal?.reason?.code !== "ECOMPROMISED") await savePolicy();
    throw error;
  }
}

export function warnIfUpdateSkipped({ onProgress }: JobOptions, step: number, isApplied: boolean): void {
  if (isApplied) return;
  onProgress?.({ type: "warning", message: `Step ${step}: the gradient was not finite, so the update was skipped` });
}
