// An embedder on any server with /embeddings.
import { z } from "zod";
import { RequestError } from "../../clients/http/request-error.ts";
import { RetryingClient } from "../../clients/openai/client.ts";
import { resolveModelName } from "../../clients/openai/discover.ts";
import type { HttpClient } from "../../clients/openai/http.ts";
import type { ServerSettings } from "../../clients/openai/settings.ts";
import { mapFailFast } from "../../util/abort.ts";
import { dot, splitIntoChunks } from "../../util/numbers.ts";
import type { JobOptions } from "../../util/progress.ts";
import { createEmbedder, type TextEmbedder } from "./embedder.ts";
import { createServedModel } from "./server-windows.ts";

const BATCH_SIZE = 32;

const embeddingsSchema = z.object({
  // Some servers leave out an index of 0.
  data: z.array(z.object({ index: z.int().default(0), embedding: z.array(z.number()) })),
});

export async function openEmbeddingServer(settings: ServerSettings, options: JobOptions = {}): Promise<TextEmbedder> {
  const client = new RetryingClient(settings);
  const model = await resolveModelName(client, options.signal);
  let dimensionCount: number | undefined;

  function normalizeVector(vector: number[]): Float32Array {
    const norm = Math.sqrt(dot(vector, vector));
    if (norm === 0) throw new RequestError("transient", "the server sent a vector of zeros");
    dimensionCount ??= vector.length;
    if (vector.length !== dimensionCount) {
      throw new RequestError(
        "configuration",
        `the server sent vectors of ${dimensionCount} and of ${vector.length} numbers`,
      );
    }
    return Float32Array.from(vector, (value) => value / norm);
  }

  async function request(http: HttpClient, texts: readonly string[]): Promise<Float32Array[]> {
    // Servers reject an empty string, and a model's answer can be one.
    const body = { model, input: texts.map((text) => text || " "), ...settings.extraBody };
    const { data } = await http.requestJson("embeddings", body, embeddingsSchema);
    if (data.length !== texts.length)
      throw new RequestError("transient", `${data.length} vectors for ${texts.length} texts`);
    return data.sort((a, b) => a.index - b.index).map(({ embedding }) => normalizeVector(embedding));
  }

  /** A rejected batch is split in two: either it is over the server's limit, or one text in it is. */
  async function embedBatch(http: HttpClient, texts: readonly string[]): Promise<(Float32Array | string)[]> {
    try {
      return await request(http, texts);
    } catch (error) {
      if (!(error instanceof RequestError && error.kind === "permanent")) throw error;
      if (texts.length === 1) return [error.message];
      const [first, second] = splitIntoChunks(texts, Math.ceil(texts.length / 2));
      return [...(await embedBatch(http, first)), ...(await embedBatch(http, second))];
    }
  }

  async function requestVectors(texts: readonly string[], signal?: AbortSignal): Promise<(Float32Array | string)[]> {
    const send = (batch: string[], signal: AbortSignal): Promise<(Float32Array | string)[]> =>
      client.runOrThrow((http) => embedBatch(http, batch), signal);
    return (await mapFailFast(splitIntoChunks(texts, BATCH_SIZE), send, signal)).flat();
  }

  return createEmbedder({
    name: model,
    ...createServedModel(settings.url, requestVectors),
    close: () => client.close(),
  });
}
