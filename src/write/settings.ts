// The writer's settings and their defaults. docs/writing.md describes each.
import { z } from "zod";
import { prefixApiSchema, serverSchema } from "../clients/openai/settings.ts";
import { aspectsSchema } from "../method/aspects.ts";
import type { Selector } from "../method/branching.ts";
import type { ScoreFunction } from "../registry/scorers.ts";
import { modelSchema, type ScorerSettings, SMALL_EMBEDDER, scorerSchema } from "../scoring/settings.ts";
import { validate } from "../util/validation.ts";

export const DEFAULT_WRITER = "Qwen/Qwen3-0.6B";

const nameSchema = z.string().min(1);
const countSchema = z.int().positive();
const nonBlankSchema = z.string().regex(/\S/, "it is empty");
const createFunctionSchema = <T>(): z.ZodType<T> => z.custom<T>((value) => typeof value === "function");

/** `api` is detected if absent. "chat" works with every server. */
const writingServerSchema = serverSchema.extend({
  api: z.enum([...prefixApiSchema.options, "chat"]).optional(),
});

export const writerSchema = z.strictObject({
  /** A run, a model directory, a hub id, a GGUF file, a server's address, or a server's settings. */
  model: z.union([nameSchema, writingServerSchema]).default(DEFAULT_WRITER),
  /** Whether an exported model writes the tagged format. Default: detected from one completion. */
  trained: z.boolean().optional(),
  /** A GGUF model's context length, for the prompt and the draft together. */
  contextTokens: countSchema.default(4096),
});

export const promptSchema = z.object({
  instruction: nonBlankSchema,
  system: z.string().optional(),
  history: z.array(z.object({ role: z.enum(["system", "user", "assistant"]), content: z.string() })).optional(),
});

export const requestSchema = z.strictObject({
  n: countSchema.max(256).default(4),
  /** "plain" samples without prefill or selection. */
  mode: z.enum(["branch", "plain"]).default("branch"),
  /** Default: random. */
  seed: z.int().optional(),
  /** Default: those that the model was trained on, or else the paper's five. */
  aspects: aspectsSchema.optional(),
  /** The text, by tag, of aspects that every draft shares. */
  pinned: z.record(z.string(), nonBlankSchema).default({}),
  /** Earlier drafts, whose plans the new ones should differ from. */
  unlike: z.array(z.object({ plan: z.record(z.string(), z.string()) })).default([]),
  selector: z.union([z.enum(["ngram", "embedding", "none"]), createFunctionSchema<Selector>()]).default("ngram"),
  embedder: modelSchema.default(SMALL_EMBEDDER),
  /** K, the candidates for the first aspect. Default: 4n, or n with no selector. */
  branchFactor: countSchema.max(4096).optional(),
  /** Candidates for each later aspect of each plan. Default: K / n. */
  perParent: countSchema.max(256).optional(),
  /** Sorts the drafts, best first: a reward model's name, a scorer's settings or a function. */
  rank: z.union([nameSchema, scorerSchema, createFunctionSchema<ScoreFunction>()]).optional(),
  temperature: z.number().min(0).default(0.7),
  topP: z.number().gt(0).max(1).default(0.8),
  planTemperature: z.number().min(0).default(1),
  /** The token limit of one draft. For a trained model it includes the plan. */
  maxTokens: countSchema.default(1024),
  /** The token limit of one aspect. Default: 192 for a trained model, else 24 or 64. */
  aspectTokens: countSchema.optional(),
});

export type WriteSettings = z.output<typeof requestSchema>;
type ServerSettings = z.output<typeof writingServerSchema>;

/** Expands a URL to server settings. Any other string names a local model and is returned unchanged. */
export function parseModelSource(model: string | ServerSettings): string | ServerSettings {
  const isUrl = typeof model === "string" && /^https?:\/\//i.test(model);
  return isUrl ? validate({ url: model }, writingServerSchema, "model") : model;
}

/** A string in `rank` names a reward model. */
export function toScorerSettings(rank: string | ScorerSettings): ScorerSettings {
  return typeof rank === "string" ? { type: "model", model: rank } : rank;
}
