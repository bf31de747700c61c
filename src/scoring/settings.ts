// The config sections that name a model for some job: scoring, embedding, judging or teaching.
import { z } from "zod";
import { rewardServerSchema, type ServerSettings, serverSchema } from "../clients/openai/settings.ts";
import { type DeviceName, deviceSchema } from "../util/device.ts";

const name = z.string().min(1);

/** Default: the device of the run or the call. */
const device = deviceSchema.optional();

/** A hub id, a directory or a run on the local engine, alone or with its device; or else a server. */
export const modelSchema = z.union([name, serverSchema, z.strictObject({ model: name, device: deviceSchema })]);
export type ModelSettings = z.output<typeof modelSchema>;

export interface LocalModel {
  model: string;
  device?: DeviceName;
}

export function isServer(settings: ModelSettings | undefined): settings is ServerSettings {
  return typeof settings === "object" && "url" in settings;
}

export function toLocalModel(settings: Exclude<ModelSettings, ServerSettings>): LocalModel {
  return typeof settings === "string" ? { model: settings } : settings;
}

/**
 * Returns `settings` as they would be written with no model naming its device, for cache keys and comparisons: a model
 * may move to another device. A server's settings are unchanged, since its `extraBody` may have any key.
 */
export function omitDevices(settings: unknown): unknown {
  if (Array.isArray(settings)) return settings.map(omitDevices);
  if (typeof settings !== "object" || settings === null || "url" in settings) return settings;
  const entries = Object.entries(settings).filter(([key]) => key !== "device");
  if ("device" in settings && "model" in settings && entries.length === 1) return settings.model;
  return Object.fromEntries(entries.map(([key, value]) => [key, omitDevices(value)]));
}

const singleScorers = [
  z.strictObject({ type: z.literal("model"), model: name, device }),
  /** `model` defaults to the base model being trained. */
  z.strictObject({ type: z.literal("fluency"), model: name.optional(), device }),
  rewardServerSchema.extend({ type: z.literal("server") }),
  z.strictObject({
    type: z.literal("judge"),
    model: modelSchema,
    rubric: name.optional(),
    scale: z.tuple([z.number(), z.number()]).optional(),
    maxTokens: z.int().positive().optional(),
  }),
  /** Its default export is a `ScoreFunction`. */
  z.strictObject({ type: z.literal("module"), path: name }),
] as const;

const partSchema = z.strictObject({ weight: z.number(), scorer: z.discriminatedUnion("type", singleScorers) });

export const scorerSchema = z.discriminatedUnion("type", [
  ...singleScorers,
  z.strictObject({ type: z.literal("sum"), parts: z.array(partSchema).min(1) }),
]);
export type ScorerSettings = z.output<typeof scorerSchema>;

/** The scorers of a sum, or else the scorer itself. */
export function listScorerParts(scorer: ScorerSettings): ScorerSettings[] {
  return scorer.type === "sum" ? scorer.parts.map((part) => part.scorer) : [scorer];
}

/** Omitted settings take NoveltyBench's values. */
const classifierSchema = z.strictObject({
  type: z.literal("classifier"),
  model: name.optional(),
  /** A hub id or a directory that has an spm.model. */
  tokenizer: name.optional(),
  threshold: z.number().gt(0).lt(1).optional(),
  device,
});
export type ClassifierSettings = z.output<typeof classifierSchema>;

export const equivalenceSchema = z.discriminatedUnion("type", [
  classifierSchema,
  z.strictObject({ type: z.literal("embedding"), model: modelSchema, threshold: z.number().gt(-1).lt(1) }),
  z.strictObject({ type: z.literal("judge"), model: modelSchema }),
]);
export type EquivalenceSettings = z.output<typeof equivalenceSchema>;

export const DEFAULT_SCORER: ScorerSettings = { type: "model", model: "Skywork/Skywork-Reward-V2-Qwen3-0.6B" };
export const DEFAULT_EMBEDDER = "Qwen/Qwen3-Embedding-0.6B";
export const SMALL_EMBEDDER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2";
/** The default in release 0.1.0. Runs and draft files that were started with it continue with it. */
export const PREVIOUS_SMALL_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2";
/** The threshold is fitted on NoveltyBench's labelled pairs: see docs/scoring.md. */
export const DEFAULT_EQUIVALENCE: EquivalenceSettings = {
  type: "embedding",
  model: SMALL_EMBEDDER,
  threshold: 0.89,
};
