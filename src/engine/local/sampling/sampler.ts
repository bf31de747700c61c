// Continuous batching: the continuations of all overlapping calls share each step, and leave it as they finish.
import { setImmediate as yieldToEventLoop } from "node:timers/promises";
import { STOP_DECODING } from "../../../clients/types.ts";
import { LimitError, SettingError } from "../../../util/errors.ts";
import { splitIntoChunks } from "../../../util/numbers.ts";
import { createRandom } from "../../../util/random.ts";
import type { Continuation, SampleRequest, Sampler } from "../../types.ts";
import type { AdaptedModel } from "../backend.ts";
import type { DecodeRunner, SampledToken, SamplingLimits } from "../batching/decode-runner.ts";
import { JobQueue, type SequenceState } from "../batching/job-queue.ts";
import { checkTokens } from "../model.ts";

interface PendingSampleCall {
  unfinishedCount: number;
  settle(error?: unknown): void;
}

export class LocalSampler implements Sampler {
  private readonly adaptedModel: AdaptedModel;
  private readonly decode: (tokens: number[]) => string;
  readonly runner: DecodeRunner;
  private readonly queue = new JobQueue();
  private readonly calls = new Set<PendingSampleCall>();
  private decodeLoopPromise?: Promise<void>;

  constructor(adaptedModel: AdaptedModel, decode: (tokens: number[]) => string, limits: SamplingLimits) {
    this.adaptedModel = adaptedModel;
    this.decode = decode;
    this.runner = adaptedModel.model.backend.createDecodeRunner(adaptedModel, limits);
  }

  async sample(requests: readonly SampleRequest[], signal?: AbortSignal): Promise<Continuation[][]> {
    signal?.throwIfAborted();
    const validRequests = requests.map((request) => this.validateRequest(request));
    const states = validRequests.map(({ seeds }) =>
      seeds.map(
        (seed, index): SequenceState => ({
          index,
          random: createRandom(seed),
          tokens: [],
          logprobs: [],
          stop: "length",
          cachedCount: 0,
          done: false,
        }),
      ),
    );
    const unfinishedCount = states.flat().length;
    if (unfinishedCount === 0) return states;

    const { promise, resolve, reject } = Promise.withResolvers<void>();
    const abort = (): void => call.settle(signal?.reason);
    const call: PendingSampleCall = {
      unfinishedCount,
      settle: (error) => {
        signal?.removeEventListener("abort", abort);
        this.calls.delete(call);
        this.queue.remove(call);
        this.runner.release(call);
        if (error === undefined) resolve();
        else reject(error);
      },
    };
    signal?.addEventListener("abort", abort);
    this.calls.add(call);
    validRequests.forEach((request, i) => {
      for (const sequences of splitIntoChunks(states[i], this.runner.getMaxSequencesPerJob(request))) {
        this.queue.add({ call, request, sequences });
      }
    });
    this.decodeLoopPromise ??= this.runDecodeLoop();
    await promise;
    return states.map((sequences) =>
      sequences.map(({ tokens, logprobs, stop }) => ({ tokens: [...tokens], logprobs, stop })),
    );
  }

  /** Waits for running calls, then drops the KV cache, before the weights change or to free memory. */
  async reset(): Promise<void> {
    while (this.decodeLoopPromise) await this.decodeLoopPromise;
    this.free();
  }

  free(): void {
    for (const call of this.calls) call.settle(new Error("The model is closed"));
    this.runner.free();
  }

  private validateRequest(request: SampleRequest): SampleRequest {
    const { prefix, maxTokens, temperature, topK = 0, topP = 1, minP = 0 } = request;
    checkTokens(this.adaptedModel, prefix);
    const { contextLength } = this.adaptedModel.model.config;
    if (prefix.length === 0 || prefix.length >= contextLength) {
      throw new LimitError(`prefix must have 1 to ${contextLength - 1} tokens; received ${prefix.length}`);
    }
    checkRange("maxTokens", maxTokens, 1);
    checkRange("temperature", temperature, 0);
    if (!Number.isInteger(topK)) throw new SettingError(`topK must be an integer; received ${topK}`);
    checkRange("topK", topK, 0);
    checkRange("topP", topP, 0);
    checkRange("minP", minP, 0, 1);
    if (request.stopTexts?.includes("")) throw new SettingError("stopTexts must not contain an empty string");
    // The KV cache refers to the prefix after the call ends, so it is copied.
    return { ...request, prefix: [...prefix], maxTokens: Math.min(maxTokens, contextLength - prefix.length) };
  }

  private async runDecodeLoop(): Promise<void> {
    // Yield to the event loop before each step, so that batches do not depend on timing and reruns are exact.
    for (await yieldToEventLoop(); this.queue.length > 0 || !this.runner.isIdle; await yieldToEventLoop()) {
      try {
        await this.adaptedModel.model.backend.withLock(async () => {
          for (const sampled of await this.runner.step(this.queue)) this.appendToken(sampled);
        });
      } catch (error) {
        for (const call of this.calls) call.settle(error);
        this.free();
      }
    }
    this.decodeLoopPromise = undefined;
  }

  private appendToken({ job, sequence, token, probability }: SampledToken): void {
    const { request } = job;
    const call = job.call as PendingSampleCall;
    if (!this.calls.has(call)) return;
    const { stops, stopTexts = [], maxTokens } = request;
    sequence.tokens.push(token);
    sequence.logprobs.push(Math.log(probability));
    try {
      if (request.onToken?.(sequence.index, token) === STOP_DECODING) sequence.stop = "stop";
    } catch (error) {
      call.settle(error);
    }
    // A token is at least one byte, so a stop text spans at most as many tokens as it has bytes.
    const hasStopText = (text: string): boolean =>
      this.decode(sequence.tokens.slice(-Buffer.byteLength(text))).includes(text);
    if (stops.includes(token) || stopTexts.some(hasStopText)) sequence.stop = "stop";
    sequence.done = sequence.stop === "stop" || sequence.tokens.length >= maxTokens;
    if (sequence.done && --call.unfinishedCount === 0) call.settle();
  }
}

function checkRange(name: string, value: number, min: number, max = Number.POSITIVE_INFINITY): void {
  if (!(value >= min && value <= max)) throw new SettingError(`${name} must be in [${min}, ${max}]; received ${value}`);
}
