// Sampling fields and stream reading, for both chat and raw completions.
import { z } from "zod";
import { RequestError } from "../http/request-error.ts";
import { type Completion, findFirstStopText } from "../text-model.ts";
import { type SamplingSettings, STOP_DECODING } from "../types.ts";
import type { TokenCounts } from "../usage.ts";
import type { RequestBody } from "./http.ts";
import type { PrefixApi } from "./settings.ts";

const countSchema = z.number().nullish();

export const usageSchema = z
  .object({
    prompt_tokens: countSchema,
    completion_tokens: countSchema,
    total_tokens: countSchema,
    completion_tokens_details: z.object({ reasoning_tokens: countSchema }).nullish(),
  })
  .transform((usage): Pick<StreamChunk, "tokens" | "hasReasoning"> => {
    const promptTokens = usage.prompt_tokens ?? 0;
    // Some vendors count reasoning in the total alone.
    const completionTokens = Math.max(usage.completion_tokens ?? 0, (usage.total_tokens ?? 0) - promptTokens);
    const reasoningTokens =
      usage.completion_tokens_details?.reasoning_tokens || completionTokens - (usage.completion_tokens ?? 0);
    return { tokens: { promptTokens, completionTokens }, hasReasoning: reasoningTokens > 0 };
  })
  .nullish();

/** One event of a stream. */
export interface StreamChunk {
  text: string;
  finishReason?: string | null;
  /** The stop text that the server matched and removed. */
  stopText?: string;
  /** The event carries reasoning outside `text`, or counts reasoning tokens. */
  hasReasoning?: boolean;
  /** Cumulative counts. */
  tokens?: TokenCounts | null;
}

/** Reads a stream to its end, or closes it at a stop text that the server did not apply. */
export async function readCompletionStream(
  chunks: AsyncIterable<StreamChunk>,
  stopTexts: readonly string[],
  onText?: (text: string) => unknown,
): Promise<{ completion: Completion; tokens: TokenCounts; hasHiddenReasoning: boolean }> {
  let text = "";
  let hasHiddenReasoning = false;
  let finalChunk: StreamChunk | undefined;
  // Until the server reports usage, each chunk with text counts as one token.
  let tokens: TokenCounts = { promptTokens: 0, completionTokens: 0 };
  for await (const chunk of chunks) {
    text += chunk.text;
    hasHiddenReasoning ||= chunk.hasReasoning === true;
    tokens = chunk.tokens ?? { ...tokens, completionTokens: tokens.completionTokens + (chunk.text ? 1 : 0) };
    if (chunk.finishReason) finalChunk ??= chunk;
    const stopText = findFirstStopText(text, stopTexts);
    if (stopText) text = text.slice(0, text.indexOf(stopText));
    const isStopped = chunk.text !== "" && onText?.(text) === STOP_DECODING;
    if (stopText || isStopped) return { completion: { text, stop: "stop", stopText }, tokens, hasHiddenReasoning };
  }
  const stop = parseFinishReason(finalChunk?.finishReason);
  return { completion: { text, stop, stopText: finalChunk?.stopText || undefined }, tokens, hasHiddenReasoning };
}

/** A stream without a finish reason was interrupted, even if its text looks complete. */
function parseFinishReason(reason?: string | null): "stop" | "length" {
  if (!reason) throw new RequestError("transient", "the stream ended before the reply was complete");
  if (/filter|refusal|safety|sensitive|prohibited|recitation|blocklist|spii|guardrail/i.test(reason))
    throw new RequestError("permanent", "the server's filter stopped the reply");
  if (/abort|error|insufficient/.test(reason)) throw new RequestError("transient", "the server aborted the reply");
  return /length|limit|max_tokens|repetition/.test(reason) ? "length" : "stop";
}

/**
 * The four known servers replace omitted fields with their own or the model's defaults, so every field is sent to them.
 */
export function createSamplingFields(
  { temperature, topK, topP, minP }: SamplingSettings,
  api?: PrefixApi,
): RequestBody {
  if (!api) return { temperature, top_k: topK, top_p: topP, min_p: minP };
  const fields = { temperature, top_p: topP ?? 1, min_p: minP ?? 0, presence_penalty: 0, frequency_penalty: 0 };
  if (api === "vllm" || api === "sglang") return { ...fields, top_k: topK || -1, repetition_penalty: 1 };
  // llama.cpp would apply the temperature finalChunk.
  const samplerOrder = api === "llama.cpp" && { samplers: ["temperature", "top_k", "top_p", "min_p"] };
  return { ...fields, top_k: topK ?? 0, repeat_penalty: 1, ...samplerOrder };
}
