// Compares the policy before and after RL on the same held-out prompts, with bootstrap confidence intervals.
import { hash } from "node:crypto";
import { z } from "zod";
import type { Prompt } from "../method/prompt.ts";
import { bootstrapMean, type Estimate } from "../metrics/statistics.ts";
import { computeWeightsId } from "../model/checkpoint/fingerprint.ts";
import type { Checkpoint } from "../model/checkpoint/metadata.ts";
import { identifyScorer } from "../registry/weights-identity.ts";
import { RolloutGenerator } from "../rollout/generator.ts";
import { type LoggedGroup, loggedGroupSchema } from "../run/rollout-log.ts";
import { omitDevices } from "../scoring/settings.ts";
import { makeDisposable } from "../util/disposable.ts";
import { createVersionSchema, readOptionalJson, writeJson } from "../util/files.ts";
import { readCalibration } from "./calibrate.ts";
import { openMethod, openQualityScorer, type ScoringContext } from "./choose-method.ts";
import type { TrainingContext } from "./context.ts";
import type { Dataset } from "./datasets.ts";
import { computeGroupMetrics, HELD_OUT_METRICS, type HeldOutMetric, sampleHeldOut } from "./held-out.ts";
import type { HeldOutComparisonSettings, RlConfig } from "./settings.ts";

export interface CheckResult {
  scorer: string;
  prompts: number;
  samples: number;
  /** Means over prompts. The change is paired by prompt. */
  measures: Record<HeldOutMetric, { before: Estimate; after: Estimate; change: Estimate }>;
  /** The trained model's drafts for the first few prompts. */
  drafts: LoggedGroup[];
}

const storedSamplesSchema = z.object({
  version: createVersionSchema(1),
  key: z.string(),
  scorer: z.string(),
  groups: z.array(loggedGroupSchema),
});

type StoredSamples = z.output<typeof storedSamplesSchema>;

export async function compareOnHeldOut(
  context: TrainingContext,
  scoring: ScoringContext,
  { rl, settings, prompts }: { rl: RlConfig; settings: HeldOutComparisonSettings; prompts: Dataset<Prompt> },
  checkpoints: { before?: Checkpoint; after: Checkpoint },
): Promise<CheckResult> {
  const { paths, engine, spec, signal } = context;
  const { registry, models, userFunctions } = scoring;
  const calibration = await readCalibration(paths, rl);
  // Everything except the policy's weights that determines the samples and their rewards.
  const cacheInputs = [
    [prompts.digest, settings.samples, settings.temperature, settings.topP, context.seed, context.limits],
    [omitDevices([models.quality, rl.reward]), rl.method, calibration, `${userFunctions.method}`],
    userFunctions.quality ? `${userFunctions.quality}` : await identifyScorer(registry, models.quality),
  ];

  async function loadOrSample(phase: "before" | "after", file: string): Promise<StoredSamples> {
    const checkpoint = checkpoints[phase];
    const weightsId = await computeWeightsId({ directory: spec.directory, pinnedName: spec.name, checkpoint }, signal);
    const key = hash("sha256", JSON.stringify([weightsId, ...cacheInputs]));
    const stored = await readOptionalJson(file, storedSamplesSchema);
    if (stored?.key === key) return stored;
    const scorer = await openQualityScorer(scoring);
    const method = await openMethod(scoring, rl);
    const rewardContext = { scorer, method, calibration, preset: rl.reward.preset, version: rl.reward.version };
    await using sampler = makeDisposable(await engine.openSampler({ ...spec, checkpoint: checkpoint?.directory }));
    const job = { task: `Unseen prompts, ${phase} RL`, prompts: prompts.rows, settings, signal };
    const groups = await sampleHeldOut(context, new RolloutGenerator(sampler, context.renderer), rewardContext, job);
    const result = { version: 1, key, scorer: scorer.name, groups } as const;
    await writeJson(file, result);
    return result;
  }

  const before = await loadOrSample("before", paths.heldOutBefore);
  const after = await loadOrSample("after", paths.heldOutAfter);
  const metricsBefore = before.groups.map(computeGroupMetrics);
  const metricsAfter = after.groups.map(computeGroupMetrics);
  const compareMetric = (name: HeldOutMetric): CheckResult["measures"][HeldOutMetric] => ({
    before: bootstrapMean(metricsBefore.map((metrics) => metrics[name])),
    after: bootstrapMean(metricsAfter.map((metrics) => metrics[name])),
    change: bootstrapMean(metricsAfter.map((metrics, index) => metrics[name] - metricsBefore[index][name])),
  });
  const entries = HELD_OUT_METRICS.map((name) => [name, compareMetric(name)]);
  return {
    scorer: after.scorer,
    prompts: prompts.rows.length,
    samples: settings.samples,
    measures: Object.fromEntries(entries),
    drafts: after.groups.slice(0, settings.show),
  };
}
