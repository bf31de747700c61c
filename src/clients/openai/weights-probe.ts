// Identifies the weights behind a server's model name. No API reports them, so they are inferred from the reply to a
// fixed request: log-probabilities change with any retraining.
import { hash } from "node:crypto";
import { isIP } from "node:net";
import { z } from "zod";
import { makeDisposable } from "../../util/disposable.ts";
import { RequestError } from "../http/request-error.ts";
import { RetryingClient } from "./client.ts";
import { detectServerApi, resolveModelName } from "./discover.ts";
import type { HttpClient, RequestBody } from "./http.ts";
import type { PrefixApi, ServerSettings } from "./settings.ts";

export type ServerRole = "chat" | "embedder" | "reward";

export interface ServedWeights {
  /**
   * - `hosted`: a provider's API, whose model name identifies the weights;
   * - `verified`: the server's whole reply is repeatable, so `id` changes with the weights;
   * - `unverified`: its replies vary, lack log-probabilities or are rejected, so a change may go unnoticed;
   * - `unreachable`: the request failed.
   */
  status: "hosted" | "verified" | "unverified" | "unreachable";
  id?: string;
}

export const PROBE_TEXT = "Invent an unusual opening sentence for a story.";
const PROBE_TOKEN_COUNT = 32;
const MAX_PROBE_COUNT = 3;

/** `COARSE-EXACT`: a hash of the part of a reply that survives rounding noise, and one of the rest, if any. */
type Signature = string;

function computeSignature(coarse: unknown, exact: readonly unknown[]): Signature {
  const parts = exact.length > 0 ? [coarse, exact] : [coarse];
  return parts.map((value) => hash("sha256", JSON.stringify(value)).slice(0, 16)).join("-");
}

function getCoarsePart(signature: Signature): string {
  return signature.split("-")[0];
}

/** Returns one of `knownIds` if the server still has those weights. */
export async function identifyServedWeights(
  settings: ServerSettings,
  role: ServerRole,
  knownIds: readonly string[],
  signal?: AbortSignal,
): Promise<ServedWeights> {
  await using client = makeDisposable(new RetryingClient(settings));
  let api: PrefixApi | undefined;
  try {
    api = await client.runOrThrow(detectServerApi, signal);
    if (!api && isPublicEndpoint(settings.url)) return { status: "hosted" };
    const target = { model: await resolveModelName(client, signal), api, extraBody: settings.extraBody };
    const probe = api === "ollama" ? readOllamaDigest : PROBES[role];
    const signatures: Signature[] = [];
    while (signatures.length < MAX_PROBE_COUNT) {
      const result = await client.run((http) => probe(http, target), signal);
      if (result.failure !== undefined) return { status: "unverified" };
      const signature = result.value;
      if (knownIds.includes(signature)) return describeId(signature);
      if (signatures.includes(signature)) return describeId(findCoarseId(knownIds, signature) ?? signature);
      signatures.push(signature);
    }
    const coarseParts = signatures.map(getCoarsePart);
    const knownId = knownIds.findLast((id) => coarseParts.includes(getCoarsePart(id)));
    return {
      status: "unverified",
      id: knownId ?? coarseParts.find((part, index) => coarseParts.indexOf(part) < index),
    };
  } catch {
    // The caller's own requests report the cause, unless its cache answers them all.
    signal?.throwIfAborted();
    return { status: !api && isPublicEndpoint(settings.url) ? "hosted" : "unreachable" };
  }
}

function describeId(id: Signature): ServedWeights {
  return { status: id === getCoarsePart(id) ? "unverified" : "verified", id };
}

/** An id that was recorded while the server's replies had rounding noise, and so has no exact part. */
function findCoarseId(knownIds: readonly string[], signature: Signature): string | undefined {
  return knownIds.find((id) => id === getCoarsePart(signature));
}

function isPublicEndpoint(url: string): boolean {
  const { protocol, hostname } = new URL(url);
  return protocol === "https:" && hostname.includes(".") && !isIP(hostname);
}

interface ProbeTarget {
  model: string;
  api?: PrefixApi;
  extraBody: RequestBody;
}

type Probe = (http: HttpClient, target: ProbeTarget) => Promise<Signature>;

const messageSchema = z
  .object({
    content: z.unknown().optional(),
    reasoning: z.unknown().optional(),
    reasoning_content: z.unknown().optional(),
  })
  .nullish();
const chunkSchema = z.object({
  choices: z
    .array(z.object({ message: messageSchema, delta: messageSchema, logprobs: z.unknown().optional() }))
    .nullish(),
});

async function probeChat(http: HttpClient, { model, api, extraBody }: ProbeTarget): Promise<Signature> {
  const body = {
    model,
    messages: [{ role: "user", content: PROBE_TEXT }],
    ...extraBody,
    max_tokens: PROBE_TOKEN_COUNT,
    temperature: 0,
    // A cached prefix is rounded differently from a computed one.
    ...(api === "llama.cpp" && { cache_prompt: false }),
  };
  const requestChunks = (fields: RequestBody): Promise<z.output<typeof chunkSchema>[]> =>
    Array.fromAsync(http.streamEvents("chat/completions", { ...body, ...fields }, chunkSchema));
  const chunks = await requestChunks({ logprobs: true, top_logprobs: 1 }).catch((error) => {
    if (error instanceof RequestError && error.kind === "permanent") return requestChunks({});
    throw error;
  });
  const choices = chunks.flatMap((chunk) => chunk.choices ?? []);
  const text = choices.flatMap(({ message, delta }) => Object.values(message ?? delta ?? {}));
  return computeSignature(
    text,
    choices.flatMap(({ logprobs }) => logprobs ?? []),
  );
}

function computeVectorSignature(values: readonly number[]): Signature {
  return computeSignature(
    values.slice(0, 4).map((value) => value.toPrecision(2)),
    values,
  );
}

const embeddingSchema = z.object({ data: z.array(z.object({ embedding: z.array(z.number()) })).min(1) });

async function probeEmbedder(http: HttpClient, { model, extraBody }: ProbeTarget): Promise<Signature> {
  const { data } = await http.requestJson("embeddings", { model, input: [PROBE_TEXT], ...extraBody }, embeddingSchema);
  return computeVectorSignature(data[0].embedding);
}

/** vLLM's reply, or SGLang's. */
const rewardSchema = z.union([
  z.object({ data: z.tuple([z.object({ probs: z.array(z.number()) })]) }).transform(({ data }) => data[0].probs),
  z.object({ embedding: z.array(z.number()) }).transform(({ embedding }) => embedding),
]);

async function probeReward(http: HttpClient, { model, api, extraBody }: ProbeTarget): Promise<Signature> {
  const body = api === "sglang" ? { text: PROBE_TEXT } : { model, input: PROBE_TEXT, use_activation: false };
  return computeVectorSignature(await http.requestJson("/classify", { ...body, ...extraBody }, rewardSchema));
}

const PROBES: Record<ServerRole, Probe> = { chat: probeChat, embedder: probeEmbedder, reward: probeReward };

const tagsSchema = z.object({ models: z.array(z.object({ name: z.string(), digest: z.string() })) });

/** Ollama lists a digest of each model's files. */
async function readOllamaDigest(http: HttpClient, { model }: ProbeTarget): Promise<Signature> {
  const { models } = await http.requestJson("/api/tags", undefined, tagsSchema);
  const names = [model, `${model}:latest`].map((name) => name.toLowerCase());
  const digest = models.find(({ name }) => names.includes(name.toLowerCase()))?.digest;
  if (!digest) throw new RequestError("permanent", `/api/tags does not list ${model}`);
  return computeSignature(digest, [digest]);
}
