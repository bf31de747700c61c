// Evaluation as the last stage of a run.

import type { EvaluateResult } from "../eval/evaluate.ts";
import type { EvalSettings } from "../eval/harness/settings.ts";
import { findCheckpoint } from "../model/checkpoint/metadata.ts";
import type { Scorer } from "../scoring/types.ts";
import { openQualityScorer, type ScoringContext } from "../train/choose-method.ts";
import type { Config } from "./config/schema.ts";

export type EvaluationSummary = Omit<EvaluateResult, "perPrompt" | "examples">;

/** Defaults to the run's embedder and, for a custom benchmark without a judge, to the run's quality scorer. */
async function resolveSettings(
  scoring: ScoringContext,
  evaluation: EvalSettings,
): Promise<{ settings: EvalSettings; scorer?: Scorer }> {
  const { models, userFunctions } = scoring;
  const settings = { ...evaluation, embedder: evaluation.embedder ?? models.embedder };
  if (evaluation.benchmark !== "custom" || evaluation.judge || evaluation.quality) return { settings };
  if (userFunctions.quality) return { settings, scorer: await openQualityScorer(scoring) };
  return { settings: { ...settings, quality: models.quality } };
}

/** Opens an evaluation's models and reads its files, before training. Returns the resolved settings. */
export async function checkEvaluation(
  config: Config,
  scoring: ScoringContext,
  evaluation: EvalSettings,
): Promise<EvalSettings> {
  const { validateEvaluation } = await import("../eval/evaluate.ts");
  const { settings, scorer } = await resolveSettings(scoring, evaluation);
  // An evaluation's embedder must not prevent a run from resuming.
  const isNewRun = !(await findCheckpoint(config.output));
  await validateEvaluation(scoring.registry, settings, {
    baseModel: scoring.baseModel,
    scorer,
    checkPrompts: isNewRun,
  });
  return settings;
}

export async function evaluateRun(config: Config, scoring: ScoringContext): Promise<EvaluationSummary[]> {
  const { runEvaluation } = await import("../eval/evaluate.ts");
  const { output } = config;
  const model = (await findCheckpoint(output)) ? output : config.model;
  const summaries: EvaluationSummary[] = [];
  for (const evaluation of config.eval ?? []) {
    const { settings, scorer } = await resolveSettings(scoring, evaluation);
    const subject = { model, name: output, inputPaths: [], output, baseModel: scoring.baseModel, scorer };
    const { perPrompt: _, examples: __, ...summary } = await runEvaluation(scoring.registry, settings, subject);
    summaries.push(summary);
  }
  return summaries;
}
