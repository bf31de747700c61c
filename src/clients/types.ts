// Sampling settings, token usage and the chat interface, which served and local models share.
import type { Message } from "../method/prompt.ts";
import type { Closable } from "../util/disposable.ts";

export interface SamplingSettings {
  /** 0 is greedy. */
  temperature: number;
  /** Applied in this order, as transformers does. Each is off when absent. */
  topK?: number;
  topP?: number;
  minP?: number;
}

/** Returned by `onToken` or `onText` to end that continuation, with `stop: "stop"`. */
export const STOP_DECODING = Symbol("stop decoding");

export interface ChatRequest<T> extends SamplingSettings {
  /** Added to the cache key, so that a reply is reused only within this scope. */
  cacheScope?: readonly unknown[];
  messages: readonly Message[];
  maxTokens: number;
  /** If the model's own reasoning exhausts `maxTokens`, the request is repeated with additional tokens. */
  allowReasoningTokens?: boolean;
  /** Distinguishes otherwise identical requests, also in the cache. */
  seed?: number;
  /** A JSON Schema for the reply, used if the model supports constrained decoding. */
  schema?: Record<string, unknown>;
  /** Parses a reply, or throws to request another. Only accepted replies are cached. */
  accept(reply: { text: string; stop: "stop" | "length" }): T;
  /** Called with the accumulated text as the reply is streamed. */
  onText?: (text: string) => unknown;
  /** Called with the token counts of each attempt. */
  onCount?: (tokens: Pick<Usage, "promptTokens" | "completionTokens">) => void;
}

/** `failure` is the reason why the last attempt failed or was rejected. */
export type ChatResult<T> = { value: T; failure?: undefined } | { failure: string };

export interface Usage {
  calls: number;
  cachedCalls: number;
  promptTokens: number;
  completionTokens: number;
  /** Defined only if `prices` is set. */
  cost?: number;
}

/** A teacher, a judge or a writer, served or local. */
export interface ChatModel extends Closable {
  readonly name: string;
  /** Any number of calls may overlap. Rejects only on an abort, or on an error that affects every call. */
  ask<T>(request: ChatRequest<T>, signal?: AbortSignal): Promise<ChatResult<T>>;
  getUsage(): Usage;
}
