import { z } from "zod";
import { type Calibration, fitCalibration, isConstant, UNCALIBRATED } from "../method/calibration.ts";
import type { Prompt } from "../method/prompt.ts";
import type { RolloutGenerator } from "../rollout/generator.ts";
import type { RunPaths } from "../run/directory.ts";
import type { Scorer } from "../scoring/types.ts";
import { mapFailFast } from "../util/abort.ts";
import { createVersionSchema, readJson, writeJson } from "../util/files.ts";
import { range } from "../util/numbers.ts";
import { createRandom, deriveSeed, toShuffled } from "../util/random.ts";
import type { TrainingContext } from "./context.ts";
import { normalizeDrafts, scoreDrafts } from "./rollouts.ts";
import type { RlConfig } from "./settings.ts";

const PROMPT_COUNT = 24;
const SAMPLES_PER_PROMPT = 4;

const calibrationSchema = z.object({
  version: createVersionSchema(1),
  scale: z.number().positive(),
  offset: z.number(),
});

export async function readCalibration(paths: RunPaths, { reward }: RlConfig): Promise<Calibration> {
  return reward.calibrate ? readJson(paths.calibration, calibrationSchema) : UNCALIBRATED;
}

/** Fits the scorer's scale and offset on unbranched samples of the starting policy, and stores them in the run. */
export async function calibrateScorer(
  context: Pick<TrainingContext, "paths" | "seed" | "limits" | "signal" | "onProgress">,
  { reward, temperature }: RlConfig,
  { generator, scorer, prompts }: { generator: RolloutGenerator; scorer: Scorer; prompts: readonly Prompt[] },
): Promise<void> {
  const { paths, limits, onProgress } = context;
  const shuffledPrompts = toShuffled(prompts, createRandom(context.seed, "calibration"));
  const sampling = { temperature, maxTokens: limits.responseTokens };
  const total = PROMPT_COUNT * SAMPLES_PER_PROMPT;
  let sampleCount = 0;
  async function scorePrompt(index: number, signal: AbortSignal): Promise<number[]> {
    const prompt = shuffledPrompts[index % shuffledPrompts.length];
    const seed = deriveSeed(context.seed, "calibration", index);
    const drafts = await generator.sample(prompt, SAMPLES_PER_PROMPT, { ...sampling, seed, signal });
    const scores = await scoreDrafts(scorer, prompt, normalizeDrafts(drafts, reward), signal);
    sampleCount += SAMPLES_PER_PROMPT;
    onProgress?.({ type: "progress", task: "Calibrating the scorer", done: sampleCount, total, unit: "samples" });
    return scores.filter((score) => score !== undefined);
  }
  const scores = (await mapFailFast(range(PROMPT_COUNT), scorePrompt, context.signal)).flat();
  await writeJson(paths.calibration, { version: 1, scorer: scorer.name, ...fitCalibration(scores, reward.version) });
  if (isConstant(scores)) {
    const outcome = scores[0] > 0 ? "passes" : "fails";
    const message = `All ${scores.length} calibration samples scored ${scores[0]}. That score ${outcome} the quality threshold, because only a positive constant passes`;
    onProgress?.({ type: "warning", message });
  }
}
