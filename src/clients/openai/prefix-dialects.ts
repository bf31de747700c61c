// How each of the four servers renders a chat and continues raw text.
import { z } from "zod";
import type { Message } from "../../method/prompt.ts";
import type { SamplingSettings } from "../types.ts";
import { createSamplingFields, type StreamChunk, usageSchema } from "./completions.ts";
import type { HttpClient, RequestBody } from "./http.ts";
import { createOllamaBody, createOllamaOptions, ollamaSchema } from "./ollama.ts";
import type { PrefixApi, ServerSettings } from "./settings.ts";
import { detokenize, tokenize } from "./tokenize.ts";

export interface CompletionOptions extends SamplingSettings {
  maxTokens: number;
  /** A continuation ends before the first of these, or at the model's end of turn. */
  stopTexts?: readonly string[];
  /** Special tokens to keep in the text beside the stop texts and the think tags. llama.cpp keeps no others. */
  tags?: readonly string[];
}

export interface Dialect {
  render(http: HttpClient, messages: readonly Message[]): Promise<string>;
  /** For a server that would add a second BOS to text. */
  encode?(http: HttpClient, prefix: string): Promise<number[]>;
  stream(
    http: HttpClient,
    prompt: string | number[],
    seed: number,
    request: CompletionOptions,
  ): AsyncIterable<StreamChunk>;
}

export function createDialect(api: PrefixApi, model: string, { extraBody }: ServerSettings): Dialect {
  if (api === "llama.cpp") return createLlamaCppDialect(model, extraBody);
  return api === "ollama" ? createOllamaDialect(model, extraBody) : createVllmOrSglangDialect(api, model, extraBody);
}

/** The stop text or token id that matched: vLLM's `stop_reason`, SGLang's `matched_stop`. */
const matchedSchema = z.union([z.string(), z.number()]).nullish();
const choiceSchema = z.object({
  text: z.string(),
  finish_reason: z.string().nullish(),
  stop_reason: matchedSchema,
  matched_stop: matchedSchema,
});
const completionSchema = z
  .object({ choices: z.array(choiceSchema), usage: usageSchema })
  .transform(({ choices: [choice], usage }): StreamChunk => {
    const matchedStop = choice?.stop_reason ?? choice?.matched_stop;
    const stopText = typeof matchedStop === "string" ? matchedStop : undefined;
    return { text: choice?.text ?? "", finishReason: choice?.finish_reason, stopText, tokens: usage?.tokens };
  });

function createVllmOrSglangDialect(api: PrefixApi, model: string, extraBody: RequestBody): Dialect {
  return {
    async render(http, messages) {
      const input = { messages, add_generation_prompt: true, chat_template_kwargs: extraBody.chat_template_kwargs };
      return detokenize(http, model, await tokenize(http, model, input));
    },
    encode: (http, prompt) => tokenize(http, model, { prompt }),
    stream(http, prompt, seed, request) {
      const body = {
        model,
        prompt,
        seed,
        max_tokens: request.maxTokens,
        ...createSamplingFields(request, api),
        // vLLM accepts at most four stop texts. The caller matches all of them in the text.
        stop: request.stopTexts?.slice(0, 4),
        skip_special_tokens: false,
        spaces_between_special_tokens: false,
        stream: true,
        stream_options: { include_usage: true },
      };
      return http.streamEvents("completions", { ...body, ...extraBody }, completionSchema);
    },
  };
}

const llamaCppSchema = z
  .object({
    content: z.string(),
    stop_type: z.string().optional(),
    stopping_word: z.string().optional(),
    tokens_evaluated: z.number(),
    tokens_predicted: z.number(),
  })
  .transform(
    (event): StreamChunk => ({
      text: event.content,
      finishReason: event.stop_type,
      stopText: event.stopping_word || undefined,
      tokens: { promptTokens: event.tokens_evaluated, completionTokens: event.tokens_predicted },
    }),
  );

function createLlamaCppDialect(model: string, extraBody: RequestBody): Dialect {
  return {
    // The server leaves the BOS out of this text, and adds it to a prompt.
    async render(http, messages) {
      const body = { model, messages, chat_template_kwargs: extraBody.chat_template_kwargs };
      return (await http.requestJson("/apply-template", body, z.object({ prompt: z.string() }))).prompt;
    },
    stream(http, prompt, seed, request) {
      const { maxTokens, stopTexts = [], tags = [] } = request;
      const body = {
        model,
        prompt,
        seed,
        n_predict: maxTokens,
        ...createSamplingFields(request, "llama.cpp"),
        stop: stopTexts,
        preserved_tokens: ["<think>", "</think>", ...stopTexts, ...tags],
        cache_prompt: true,
        stream: true,
      };
      return http.streamEvents("/completion", { ...body, ...extraBody }, llamaCppSchema);
    },
  };
}

const renderedSchema = z.object({ _debug_info: z.object({ rendered_template: z.string() }) });

function createOllamaDialect(model: string, extraBody: RequestBody): Dialect {
  return {
    async render(http, messages) {
      const body = { ...createOllamaBody(model, {}, extraBody), messages, stream: false, _debug_render_only: true };
      return (await http.requestJson("/api/chat", body, renderedSchema))._debug_info.rendered_template;
    },
    // Stop texts are not sent, because Ollama reports them like the end of turn. The caller closes the stream at one.
    stream(http, prompt, seed, request) {
      // With `think` on, Ollama would remove the think block from the text.
      const body = createOllamaBody(model, createOllamaOptions(request, seed), extraBody);
      return http.streamEvents("/api/generate", { ...body, prompt, raw: true, think: false }, ollamaSchema);
    },
  };
}
