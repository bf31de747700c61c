// Ollama's native API. Its /v1/chat/completions silently truncates long prompts, and supports neither top-k nor min-p.
import { z } from "zod";
import type { SamplingSettings } from "../types.ts";
import { createSamplingFields, type StreamChunk } from "./completions.ts";
import type { RequestBody } from "./http.ts";

/** An event of /api/generate or /api/chat. */
export const ollamaSchema = z
  .object({
    response: z.string().optional(),
    message: z.object({ content: z.string(), thinking: z.string().nullish() }).optional(),
    done_reason: z.string().optional(),
    prompt_eval_count: z.number().default(0),
    eval_count: z.number().optional(),
  })
  .transform(
    ({ response, message, done_reason, prompt_eval_count, eval_count }): StreamChunk => ({
      text: response ?? message?.content ?? "",
      finishReason: done_reason,
      hasReasoning: Boolean(message?.thinking),
      tokens: eval_count === undefined ? null : { promptTokens: prompt_eval_count, completionTokens: eval_count },
    }),
  );

export function createOllamaOptions(request: SamplingSettings & { maxTokens: number }, seed?: number): RequestBody {
  return { seed, num_predict: request.maxTokens, ...createSamplingFields(request, "ollama") };
}

/** The user's `options`, such as `num_ctx`, are mergedOptions with ours. */
export function createOllamaBody(model: string, options: RequestBody, extraBody: RequestBody): RequestBody {
  const mergedOptions = { ...options, ...(extraBody.options as RequestBody) };
  return { model, stream: true, truncate: false, shift: false, ...extraBody, options: mergedOptions };
}
