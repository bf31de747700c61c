// A teacher, judge or writer on any server with /chat/completions.
import { z } from "zod";
import { raceWithAbort } from "../../util/abort.ts";
import type { JobOptions } from "../../util/progress.ts";
import { createChatModel, type Generate, type GenerateRequest, type Generation } from "../chat-model.ts";
import { RequestError } from "../http/request-error.ts";
import type { ChatModel, ChatResult } from "../types.ts";
import { RetryingClient } from "./client.ts";
import { createSamplingFields, readCompletionStream, type StreamChunk, usageSchema } from "./completions.ts";
import { detectServerApi, resolveModelName } from "./discover.ts";
import { getBaseUrl, type HttpClient, type RequestBody } from "./http.ts";
import { createOllamaBody, createOllamaOptions, ollamaSchema } from "./ollama.ts";
import type { PrefixApi, ServerSettings } from "./settings.ts";
import { restoreThinkPrefill } from "./think-prefill.ts";

export interface ChatServerOptions extends JobOptions {
  /** The path of the response cache. */
  cache?: string;
  /** From `identifyServedWeights`. */
  weightsId?: string;
}

/** Optional request fields, least important first, with patterns of the errors that reject them. */
const OPTIONAL_FIELDS: Record<string, RegExp> = {
  stream_options: /stream_options|include_usage/,
  seed: /\bseed\b/,
  min_p: /min_p/,
  top_k: /top_k/,
  top_p: /top_p/,
  response_format: /response.format|schema|structured.output|grammar/i,
  temperature: /temperature/i,
  // Not "max_tokens is too large", which is about one request.
  max_tokens: /^(?=.*max_tokens).*(unsupported|not supported|unrecognized|unknown|not permitted)/i,
  stream: /\bstream(ing)?\b/i,
};

/** Reasoning arrives in separate fields, or in parts whose type is not "text", and is discarded. */
const contentSchema = z.union([
  z.string(),
  z
    .array(z.object({ type: z.string(), text: z.string().optional() }))
    .transform((parts) => parts.map(({ type, text }) => (type === "text" ? text : "")).join("")),
]);
const messageSchema = z
  .object({
    content: contentSchema.nullish(),
    refusal: z.string().nullish(),
    reasoning: z.unknown().optional(),
    reasoning_content: z.unknown().optional(),
  })
  .nullish();
const chunkSchema = z
  .object({
    choices: z
      .array(z.object({ delta: messageSchema, message: messageSchema, finish_reason: z.string().nullish() }))
      .nullish(),
    usage: usageSchema,
  })
  .transform(({ choices, usage }): StreamChunk => {
    const [choice] = choices ?? [];
    const part = choice?.delta ?? choice?.message;
    return {
      text: part?.content ?? "",
      finishReason: part?.refusal ? "refusal" : choice?.finish_reason,
      hasReasoning: Boolean(part?.reasoning || part?.reasoning_content || usage?.hasReasoning),
      tokens: usage?.tokens,
    };
  });

/** With `model` set, nothing is sent until a reply is missing from the cache. Dropped fields go to `onProgress`. */
export async function openChatServer(settings: ServerSettings, options: ChatServerOptions = {}): Promise<ChatModel> {
  const client = new RetryingClient(settings);
  const model = await resolveModelName(client, options.signal);
  /** The server's error message for each field that it rejects. */
  const rejectedFields = new Map<string, string>();
  let apiDetection: Promise<ChatResult<PrefixApi | undefined>> | undefined;
  let hasSucceeded = false;

  /** Retries without each optional field that the server rejects. After a success, later requests omit it too. */
  async function requestWithFallback(http: HttpClient, request: GenerateRequest, api?: PrefixApi): Promise<Generation> {
    const omittedFields = new Map(rejectedFields);
    for (;;) {
      const body = createRequestBody(request, api, [...omittedFields.keys()]);
      try {
        const chunks = http.streamEvents("chat/completions", { model, ...body, ...settings.extraBody }, chunkSchema);
        const generation = await readReply(chunks, request);
        hasSucceeded = true;
        for (const [field, reason] of omittedFields) recordRejectedField(field, reason);
        return generation;
      } catch (error) {
        if (!isPermanentError(error)) throw error;
        const { message } = error;
        const field = Object.keys(OPTIONAL_FIELDS).find(
          (name) => body[name] !== undefined && OPTIONAL_FIELDS[name].test(message),
        );
        if (!field) throw error;
        omittedFields.set(field, message);
      }
    }
  }

  function recordRejectedField(field: string, reason: string): void {
    if (!rejectedFields.has(field) && field !== "max_tokens") {
      options.onProgress?.({ type: "warning", message: `Requests to ${model} are sent without ${field}: ${reason}` });
    }
    rejectedFields.set(field, reason);
  }

  async function requestReply(http: HttpClient, request: GenerateRequest, api?: PrefixApi): Promise<Generation> {
    if (api === "ollama") {
      const body = createOllamaBody(model, createOllamaOptions(request, request.seed), settings.extraBody);
      const chatBody = { messages: request.messages, format: request.schema, ...body };
      return readReply(http.streamEvents("/api/chat", chatBody, ollamaSchema), request);
    }
    try {
      return await requestWithFallback(http, request, api);
    } catch (error) {
      if (hasSucceeded || !isPermanentError(error)) throw error;
      // Before the first success, a rejection is a configuration error if a trivial prompt is rejected too.
      const messages = request.messages.map(({ role }) => ({ role, content: "Say OK." }));
      await requestWithFallback(http, { ...request, messages, onText: undefined }, api).catch((probeError) => {
        throw isPermanentError(probeError) ? new RequestError("configuration", probeError.message) : probeError;
      });
      throw error;
    }
  }

  const generate: Generate = async (request, signal) => {
    // A failed detection is not cached, because the server may recover.
    apiDetection ??= client.run(detectServerApi).catch((error) => {
      apiDetection = undefined;
      throw error;
    });
    const detection = await raceWithAbort(apiDetection, signal);
    const api = detection.failure === undefined ? detection.value : undefined;
    if (detection.failure !== undefined) apiDetection = undefined;
    const result = await client.run((http) => requestReply(http, request, api), signal);
    if (result.failure !== undefined) return result;
    // If chat requests succeed while the model list fails, do not request the list again.
    apiDetection ??= Promise.resolve({ value: api });
    return result.value;
  };

  async function getApi(): Promise<PrefixApi | undefined> {
    const result = await apiDetection;
    return result?.failure === undefined ? result?.value : undefined;
  }

  return createChatModel(model, restoreThinkPrefill(generate, { client, model, getApi }), {
    cache: options.cache,
    identity: [getBaseUrl(settings.url), settings.extraBody],
    weightsId: options.weightsId,
    prices: settings.prices,
    close: () => client.close(),
  });
}

function createRequestBody(request: GenerateRequest, api: PrefixApi | undefined, omittedFields: string[]): RequestBody {
  const { messages, maxTokens, seed, schema } = request;
  const body: RequestBody = {
    messages,
    [omittedFields.includes("max_tokens") ? "max_completion_tokens" : "max_tokens"]: maxTokens,
    ...createSamplingFields(request, api),
    seed,
    response_format: schema && { type: "json_schema", json_schema: { name: "reply", strict: true, schema } },
    stream: true,
    stream_options: omittedFields.includes("stream") ? undefined : { include_usage: true },
  };
  for (const field of omittedFields) delete body[field];
  return body;
}

function isPermanentError(error: unknown): error is RequestError {
  return error instanceof RequestError && error.kind === "permanent";
}

async function readReply(chunks: AsyncIterable<StreamChunk>, request: GenerateRequest): Promise<Generation> {
  const { completion, hasHiddenReasoning, tokens } = await readCompletionStream(chunks, [], request.onText);
  return { text: completion.text, stop: completion.stop, hasHiddenReasoning, ...tokens };
}
