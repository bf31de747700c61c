// Generates drafts with the evaluated model, local or served. Each has its own seed and is cached on arrival.

import pLimit from "p-limit";
import { bindIdentity, readCacheRecord, writeCacheRecord } from "../../clients/cache-identity.ts";
import type { ServerSettings } from "../../clients/openai/settings.ts";
import type { ChatRequest, SamplingSettings } from "../../clients/types.ts";
import { normalizeDraft } from "../../method/answers.ts";
import { type Prompt, toMessages } from "../../method/prompt.ts";
import { computeFingerprint, computeWeightsId } from "../../model/checkpoint/fingerprint.ts";
import { locateModel } from "../../model/checkpoint/metadata.ts";
import type { ModelRegistry } from "../../registry/model-registry.ts";
import { identifyServer } from "../../registry/weights-identity.ts";
import { isServer, type ModelSettings, toLocalModel } from "../../scoring/settings.ts";
import { InputError } from "../../util/errors.ts";
import { range } from "../../util/numbers.ts";
import { deriveSeed } from "../../util/random.ts";
import type { EvaluationReport } from "./report.ts";
import type { ResultCache } from "./result-cache.ts";

/** Fills an engine's batch or a server's queue, while prompts still finish incrementally. */
const MAX_CONCURRENT_DRAFTS = 256;

export interface EvalSampling extends SamplingSettings {
  maxTokens: number;
}

export interface GeneratedDraft {
  /** Excludes the plan and reasoning. Absent if the request failed. */
  answer?: string;
  problem?: string;
  cut?: boolean;
}

type SampleDraft = (prompt: Prompt, seed: number, signal?: AbortSignal) => Promise<GeneratedDraft>;

/** Generates the samples of `prompt` numbered from `startIndex`. `count` defaults to the `samples` setting. */
export type GenerateDrafts = (prompt: Prompt, count?: number, startIndex?: number) => Promise<GeneratedDraft[]>;

/** Seeds derive from the prompt, so every model gets the same random streams. An empty answer is malformed. */
export function createDraftGenerator(
  sampleDraft: SampleDraft,
  { seed, samples }: { seed: number; samples: number },
  report: EvaluationReport,
  signal: AbortSignal,
): GenerateDrafts {
  const limit = pLimit(MAX_CONCURRENT_DRAFTS);
  return async (prompt, count = samples, startIndex = 0) => {
    const drafts = await limit.map(range(count, startIndex), async (index) =>
      normalizeDraft(await sampleDraft(prompt, deriveSeed(seed, prompt.instruction, index), signal)),
    );
    for (const draft of drafts) report.recordDraft(draft);
    return drafts;
  };
}

/**
 * Limits which of a served model's cached drafts are reused. Where its weights cannot be verified, only an interrupted
 * evaluation reuses them: once `onFinished` has been called, the next evaluation starts a new generation of drafts.
 */
async function openDraftScope(
  registry: ModelRegistry,
  { store }: ResultCache,
  settings: ServerSettings,
  benchmark: string,
): Promise<{ cacheScope: unknown[]; onFinished?: () => void }> {
  const { status, id } = await identifyServer(registry, settings, "chat");
  if (status === "hosted") return { cacheScope: [] };
  const recordName = ["last finished generation", settings.url, settings.model, benchmark];
  const finishedGeneration = readCacheRecord<number>(store, recordName);
  const generation = finishedGeneration === undefined ? 0 : finishedGeneration + (status === "verified" ? 0 : 1);
  return { cacheScope: [id, generation], onFinished: () => writeCacheRecord(store, recordName, generation) };
}

export async function openDraftSampler(
  registry: ModelRegistry,
  cache: ResultCache,
  settings: ModelSettings,
  sampling: EvalSampling,
  benchmark: string,
): Promise<{ sampleDraft: SampleDraft; onFinished?: () => void }> {
  if (isServer(settings)) {
    const { cacheScope, onFinished } = await openDraftScope(registry, cache, settings, benchmark);
    const chat = await registry.openChat(settings);
    const accept: ChatRequest<GeneratedDraft>["accept"] = ({ text, stop }) => ({
      answer: text,
      cut: stop === "length",
    });
    const sampleDraft: SampleDraft = async (prompt, seed, signal) => {
      const result = await chat.ask({ ...sampling, messages: toMessages(prompt), seed, accept, cacheScope }, signal);
      return result.failure === undefined ? result.value : { problem: result.failure };
    };
    return { sampleDraft, onFinished };
  }
  const { model, device } = toLocalModel(settings);
  const locatedModel = await locateModel(model, registry.options);
  const weightsId = await computeWeightsId(locatedModel, registry.options.signal);
  const identity = bindIdentity(cache.store, await computeFingerprint(locatedModel), weightsId);
  const sampleDraft: SampleDraft = (prompt, seed, signal) =>
    cache
      .getOrCompute(["draft", identity, toMessages(prompt), sampling, seed], async (): Promise<GeneratedDraft> => {
        const { writer } = await registry.openGenerator(model, device);
        const [{ answer, problem, cut }] = await writer.sample(prompt, 1, { ...sampling, seed, signal });
        return { answer, problem, cut };
      })
      .catch(async (error) => {
        // A model that fails to load is fatal. A prompt that exceeds its context fails only this draft.
        await registry.openGenerator(model, device);
        if (error instanceof InputError) return { problem: error.message };
        throw error;
      });
  return { sampleDraft };
}
