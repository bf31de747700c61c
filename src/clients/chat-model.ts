// The logic that served and local chat models share: reply validation, retries, caching and usage totals.
import { hash } from "node:crypto";
import { splitThinkBlock } from "../method/think-block.ts";
import { createSignalCombiner, raceWithAbort } from "../util/abort.ts";
import { getErrorMessage } from "../util/errors.ts";
import { deriveSeed } from "../util/random.ts";
import { bindIdentity } from "./cache-identity.ts";
import { type ChatReply, openResponseCache } from "./response-cache.ts";
import type { ChatModel, ChatRequest, ChatResult } from "./types.ts";
import { type Prices, type TokenCounts, UsageTracker } from "./usage.ts";

export type GenerateRequest = Omit<ChatRequest<unknown>, "accept">;
export interface Generation extends ChatReply, TokenCounts {
  /** The server reported reasoning that is not part of `text`. */
  hasHiddenReasoning?: boolean;
}

/**
 * Generates one reply, including its reasoning. A `failure`, such as a prompt that is too long, affects only this
 * request; a rejection propagates to the caller.
 */
export type Generate = (request: GenerateRequest, signal: AbortSignal) => Promise<Generation | { failure: string }>;

export interface ChatModelOptions {
  /** The path of the response cache. */
  cache?: string;
  /** Anything besides the name and the request that determines replies, such as a checkpoint. Part of the cache key. */
  identity?: unknown;
  /** Replies are cachedOutcome only for the weights that generated them. */
  weightsId?: string;
  prices?: Prices;
  /** Releases the resources of `generate`. */
  close?: () => void | Promise<void>;
}

const MAX_ATTEMPTS = 3;
/** A greedy retry would only repeat the reply that was rejected. */
const MIN_RETRY_TEMPERATURE = 0.5;
/** Added to `maxTokens` on successive retries, if `allowReasoningTokens` is set. */
const REASONING_TOKEN_ALLOWANCES = [4096, 25_000];
/** A low estimate for text in any script. */
const BYTES_PER_TOKEN = 3;

type Outcome<T> = { value: T; reply: ChatReply } | { failure: string };

export async function createChatModel(
  name: string,
  generate: Generate,
  options: ChatModelOptions = {},
): Promise<ChatModel> {
  const cache = options.cache === undefined ? undefined : await openResponseCache(options.cache);
  const modelKey = bindIdentity(cache, [name, options.identity], options.weightsId);
  const usageTracker = new UsageTracker(options.prices);
  const inFlight = new Map<string, Promise<Outcome<unknown>>>();
  const closeController = new AbortController();
  const combineSignal = createSignalCombiner(closeController.signal);

  async function generateAndCount(request: GenerateRequest, signal: AbortSignal): ReturnType<Generate> {
    signal.throwIfAborted();
    const generation = await generate(request, signal);
    if ("failure" in generation) return generation;
    closeController.signal.throwIfAborted();
    usageTracker.recordCall(generation);
    request.onCount?.(generation);
    return generation;
  }

  async function generateValidReply<T>(request: ChatRequest<T>, key: string, signal: AbortSignal): Promise<Outcome<T>> {
    const allowances = request.allowReasoningTokens ? [...REASONING_TOKEN_ALLOWANCES] : [];
    let { maxTokens } = request;
    for (let attempt = 0; ; attempt++) {
      let generation = await generateAndCount({ ...createAttemptRequest(request, attempt), maxTokens }, signal);
      if ("failure" in generation) return generation;
      while (allowances.length > 0 && isTruncatedByReasoning(generation, request.maxTokens)) {
        const raisedLimit = request.maxTokens + (allowances.shift() as number);
        const retryGeneration = await generateAndCount(
          { ...createAttemptRequest(request, attempt), maxTokens: raisedLimit },
          signal,
        );
        // The raised limit may exceed the model's context. The truncated answer is then kept, unless it is empty.
        if ("failure" in retryGeneration && !stripReasoning(generation.text).trim()) return retryGeneration;
        if ("failure" in retryGeneration) break;
        generation = retryGeneration;
        maxTokens = raisedLimit;
      }
      const reply = { text: stripReasoning(generation.text), stop: generation.stop };
      const outcome = validateReply(reply, { ...request, maxTokens });
      if ("reply" in outcome) cache?.put(key, outcome.reply);
      if ("reply" in outcome || attempt + 1 === MAX_ATTEMPTS) return outcome;
    }
  }

  async function ask<T>(request: ChatRequest<T>, callerSignal?: AbortSignal): Promise<ChatResult<T>> {
    const signal = combineSignal(callerSignal);
    const key = computeCacheKey(modelKey, request);

    let shared: Outcome<unknown> | undefined;
    while (!shared && inFlight.has(key)) {
      // If the first caller aborts, one of the waiting callers sends the request.
      const duplicateRequest = Promise.resolve(inFlight.get(key)).catch(() => undefined);
      shared = await raceWithAbort(duplicateRequest, signal);
    }
    signal.throwIfAborted();
    if (shared && "failure" in shared) return shared;

    const cachedReply = shared?.reply ?? cache?.get(key);
    const cachedOutcome = cachedReply && validateReply(cachedReply, request);
    if (cachedOutcome && "reply" in cachedOutcome) {
      usageTracker.recordCacheHit();
      request.onText?.(cachedOutcome.reply.text);
      return { value: cachedOutcome.value };
    }

    const pendingOutcome = generateValidReply(request, key, signal).finally(() => inFlight.delete(key));
    inFlight.set(key, pendingOutcome);
    const outcome = await pendingOutcome;
    return "failure" in outcome ? outcome : { value: outcome.value };
  }

  async function close(): Promise<void> {
    if (closeController.signal.aborted) return;
    closeController.abort(new Error(`${name} has been closed`));
    cache?.close();
    await options.close?.();
  }

  return { name, ask, getUsage: () => usageTracker.getUsage(), close };
}

function computeCacheKey(modelKey: readonly unknown[], request: GenerateRequest): string {
  const { messages, maxTokens, temperature, topK, topP, minP, seed, schema, cacheScope = [] } = request;
  const turns = messages.map(({ role, content }) => [role, content]);
  const parts = [...modelKey, turns, maxTokens, temperature, topK, topP, minP, seed, schema, ...cacheScope];
  return hash("sha256", JSON.stringify(parts));
}

function createAttemptRequest(request: GenerateRequest, attempt: number): GenerateRequest {
  const { onText, seed = 0, temperature } = request;
  const first = { ...request, onText: onText && ((text: string) => onText(stripReasoning(text))) };
  if (attempt === 0) return first;
  return { ...first, seed: deriveSeed(seed, attempt), temperature: Math.max(temperature, MIN_RETRY_TEMPERATURE) };
}

/** Whether the reply reached its limit while its answer was shorter than `answerTokenLimit`. */
function isTruncatedByReasoning({ text, stop, hasHiddenReasoning }: Generation, answerTokenLimit: number): boolean {
  const answer = stripReasoning(text);
  const hasReasoning = hasHiddenReasoning || answer !== text || answer.trim() === "";
  return stop === "length" && hasReasoning && Buffer.byteLength(answer) < BYTES_PER_TOKEN * answerTokenLimit;
}

function validateReply<T>(reply: ChatReply, request: ChatRequest<T>): Outcome<T> {
  try {
    return { value: request.accept(reply), reply };
  } catch (error) {
    const hint =
      reply.stop === "length" ? ` (the reply was truncated at its limit of ${request.maxTokens} tokens)` : "";
    return { failure: getErrorMessage(error) + hint };
  }
}

export function stripReasoning(text: string): string {
  return splitThinkBlock(text).answer;
}
