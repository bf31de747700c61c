// The rollout log: one JSONL file per RL step, with every candidate and reward.
import { join } from "node:path";
import { z } from "zod";
import type { Round } from "../method/branching.ts";
import type { Draft } from "../method/format.ts";
import type { Reward } from "../method/group.ts";
import type { Prompt } from "../method/prompt.ts";
import { formatCheckpointName } from "../model/checkpoint/metadata.ts";
import { createVersionSchema, parseJson, readOptionalText, replaceFile } from "../util/files.ts";

export interface RewardedDraft extends Draft, Partial<Reward> {
  /** The scorer's raw output. Absent if the draft is malformed or scoring failed. */
  score?: number;
  /** `score` after calibration. */
  quality?: number;
  /** Absent if the sample is excluded from the loss. */
  advantage?: number;
}

export type LoggedSample = RewardedDraft & { tokens: number };

export interface LoggedGroup {
  version: 1;
  prompt: Prompt;
  /** Every candidate of every aspect; empty without branching. */
  rounds: Round[];
  samples: LoggedSample[];
}

export function getRolloutPath(stageDirectory: string, step: number): string {
  return join(stageDirectory, "rollouts", `${formatCheckpointName(step)}.jsonl`);
}

export function writeRollouts(stageDirectory: string, step: number, groups: readonly LoggedGroup[]): Promise<void> {
  return replaceFile(
    getRolloutPath(stageDirectory, step),
    groups.map((group) => `${JSON.stringify(group)}\n`).join(""),
  );
}

/** JSON stores a non-finite number as null. */
const metricSchema = z.number().nullish();
const roundSchema = z
  .looseObject({
    aspect: z.string(),
    candidates: z.array(z.looseObject({ parent: z.int(), text: z.string(), valid: z.boolean(), score: metricSchema })),
    kept: z.array(z.int()),
  })
  .refine(
    ({ candidates, kept }) => kept.every((index) => index in candidates),
    "kept has an index that is not in candidates",
  );
const sampleSchema = z.looseObject({
  plan: z.record(z.string(), z.string()),
  reasoning: z.string(),
  answer: z.string(),
  problem: z.string().optional(),
  quality: metricSchema,
  diversity: metricSchema,
  reward: metricSchema,
  advantage: metricSchema,
});

/** Validates only the fields that readers use. */
export const loggedGroupSchema = z.looseObject({
  version: createVersionSchema(1),
  prompt: z.looseObject({ instruction: z.string() }),
  rounds: z.array(roundSchema),
  samples: z.array(sampleSchema),
}) as unknown as z.ZodType<LoggedGroup>;

/** Empty if the step has not been sampled. */
export async function readRollouts(stageDirectory: string, step: number): Promise<LoggedGroup[]> {
  const file = getRolloutPath(stageDirectory, step);
  const lines = ((await readOptionalText(file)) ?? "").split("\n").filter(Boolean);
  return lines.map((line, index) => parseJson(line, loggedGroupSchema, `${file}:${index + 1}`));
}
