// Each sampling request is submitted and retrieved independently, so no prompt waits for another.
import pLimit, { type LimitFunction } from "p-limit";
import { raceWithAbort } from "../../util/abort.ts";
import { UnsupportedError } from "../../util/errors.ts";
import { roundUp } from "../../util/numbers.ts";
import type { Continuation, SampleRequest, Sampler } from "../types.ts";
import { CompletionAcknowledger } from "./acknowledger.ts";
import { ResultExpiredError } from "./connection.ts";
import type { RemoteModel } from "./remote-model.ts";
import type { TinkerResponse } from "./transport.ts";
import { decodeSamples, type SampledSequence } from "./wire.ts";

/** Sample i uses seed + i, which must fit in an int32. */
const SEED_MODULUS = 2 ** 31 - 2 ** 16;
/** For a server that compiles each length, `max_tokens` is a multiple of this. */
const MAX_TOKENS_MULTIPLE = 64;

interface SamplingSession {
  sessionId: string;
  name: string;
  requestCount: number;
  acknowledger?: CompletionAcknowledger;
}

export class RemoteSampler implements Sampler {
  private readonly model: RemoteModel;
  private readonly limit: LimitFunction;
  private session?: Promise<SamplingSession>;
  /** The value of `session`, once it has resolved. */
  private publishedSession?: SamplingSession;

  constructor(model: RemoteModel) {
    this.model = model;
    const { settings, limits } = model.connection;
    this.limit = pLimit(Math.min(settings.concurrency, limits.sample_max_concurrent_requests));
  }

  async sample(requests: readonly SampleRequest[], signal?: AbortSignal): Promise<Continuation[][]> {
    signal?.throwIfAborted();
    if (requests.some(({ minP }) => minP))
      throw new UnsupportedError("minP is not supported: a Tinker server has no min-p");
    this.session ??= this.openSession();
    const session = await (signal ? raceWithAbort(this.session, signal) : this.session);
    return Promise.all(requests.map((request) => this.limit(() => this.sampleContinuations(session, request, signal))));
  }

  /** Call it before the weights change: the next sample publishes them again. */
  async reset(): Promise<void> {
    const { session } = this;
    this.session = undefined;
    await session?.catch(() => {});
    await this.close();
  }

  /** Releases the published weights. It does not wait for a pending request, since the server may be down. */
  async close(): Promise<void> {
    const { publishedSession, model } = this;
    this.publishedSession = undefined;
    if (!publishedSession) return;
    await publishedSession.acknowledger?.close();
    if (model.connection.profile.storesSamplerWeights)
      await model.deleteCheckpoint(`sampler_weights/${publishedSession.name}`);
  }

  private async openSession(): Promise<SamplingSession> {
    const { connection } = this.model;
    const session = await this.model.publishWeights();
    const needsAcknowledgements = connection.limits.sample_use_retrieve_futures;
    const acknowledger = needsAcknowledgements ? new CompletionAcknowledger(connection, session.sessionId) : undefined;
    this.publishedSession = { ...session, requestCount: 0, acknowledger };
    return this.publishedSession;
  }

  /** Submits `body` again, under a new `seq_id`, if the server has discarded the result. */
  private async requestSamples(session: SamplingSession, body: object, signal?: AbortSignal): Promise<TinkerResponse> {
    const { connection } = this.model;
    for (let retryCount = 0; ; retryCount++) {
      const numberedBody = { sampling_session_id: session.sessionId, seq_id: session.requestCount++, ...body };
      const requestId = await connection.submit({ path: "asample", body: numberedBody }, signal);
      try {
        const response = await connection.waitForResult(requestId, signal);
        session.acknowledger?.markRetrieved(requestId);
        return response;
      } catch (error) {
        if (!(error instanceof ResultExpiredError) || retryCount === connection.settings.retries) throw error;
      }
    }
  }

  private async sampleContinuations(
    session: SamplingSession,
    request: SampleRequest,
    signal?: AbortSignal,
  ): Promise<Continuation[]> {
    const { connection } = this.model;
    const { prefix, seeds, maxTokens, stops, stopTexts = [] } = request;
    if (seeds.length === 0) return [];
    const body = {
      prompt: { chunks: [{ type: "encoded_text", tokens: prefix }] },
      num_samples: seeds.length,
      sampling_params: {
        max_tokens: connection.profile.compilesPerLength ? roundUp(maxTokens, MAX_TOKENS_MULTIPLE) : maxTokens,
        temperature: request.temperature,
        top_k: request.topK || -1,
        top_p: request.topP ?? 1,
        seed: seeds[0] % SEED_MODULUS,
        // The server accepts stop texts or stop ids, not both. `truncateSample` applies the ids afterwards.
        stop: stopTexts.length > 0 ? stopTexts : stops,
      },
    };
    const samples = connection.decode(await this.requestSamples(session, body, signal), decodeSamples);
    if (samples.length !== seeds.length || samples.some(({ tokens, logprobs }) => tokens.length !== logprobs.length)) {
      throw connection.createProtocolError("it did not return every sample, with one log-probability for each token");
    }
    return samples.map((sample) => truncateSample(sample, request));
  }
}

/** Truncates `sample` after its first stop id, or at `maxTokens`. */
function truncateSample(sample: SampledSequence, { stops, maxTokens }: SampleRequest): Continuation {
  const limit = Math.min(sample.tokens.length, maxTokens);
  const stopLength = Math.min(...stops.map((id) => sample.tokens.indexOf(id) + 1 || Number.POSITIVE_INFINITY));
  const length = Math.min(stopLength, limit);
  // Preallocated and filled by a loop, since a step has millions of tokens.
  const tokens = new Array<number>(length);
  const logprobs = new Array<number>(length);
  for (let i = 0; i < length; i++) tokens[i] = sample.tokens[i];
  for (let i = 0; i < length; i++) logprobs[i] = sample.logprobs[i];
  return {
    tokens,
    logprobs,
    stop: stopLength <= limit ? "stop" : length < sample.tokens.length ? "length" : sample.stop,
  };
}
