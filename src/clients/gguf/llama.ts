// Text completion on node-llama-cpp's prebuilt llama.cpp, which is never built or downloaded here.
import type { LlamaContextSequence, Token } from "node-llama-cpp";
import pLimit from "p-limit";
import { FormatError, getErrorMessage, LimitError } from "../../util/errors.ts";
import { commonPrefixLength, findMax } from "../../util/numbers.ts";
import { createCompletion } from "../text-model.ts";
import { STOP_DECODING } from "../types.ts";
import { openLlama } from "./open-llama.ts";
import { createPromptEncoder } from "./prompt-encoder.ts";
import type { GgufInfo, GgufRequest, GgufResult, GgufSettings } from "./protocol.ts";

/** The number of completions in one batch. Each has a KV cache of `contextTokens` tokens. */
const MAX_SEQUENCE_COUNT = 4;

export type CompleteFunction = (
  request: GgufRequest,
  signal: AbortSignal,
  onText: (text: string) => unknown,
) => Promise<GgufResult>;

export async function loadGguf({
  path,
  contextTokens,
  device = "auto",
  ...settings
}: GgufSettings): Promise<GgufInfo & { complete: CompleteFunction }> {
  const threads = settings.threads ?? (Number(process.env.DPWRITER_THREADS) || undefined);
  const llama = await openLlama(device, threads);
  const model = await llama.loadModel({ modelPath: path }).catch((cause) => {
    throw new FormatError(`${path}: not a GGUF model that llama.cpp can load (${getErrorMessage(cause)})`);
  });
  const contextSize = Math.min(contextTokens, model.trainContextSize);
  const context = await model.createContext({
    sequences: MAX_SEQUENCE_COUNT,
    contextSize,
    threads: threads ?? llama.cpuMathCores,
  });
  const { encode, prefillsThink } = createPromptEncoder(model);
  const idleSequences = Array.from({ length: MAX_SEQUENCE_COUNT }, () => context.getSequence());
  const limit = pLimit(MAX_SEQUENCE_COUNT);

  /** Removes from the pool the sequence whose KV cache shares the most tokens with `prefix`. */
  function acquireSequence(prefix: Token[]): LlamaContextSequence {
    const sharedLengths = idleSequences.map(({ contextTokens }) => commonPrefixLength(contextTokens, prefix));
    return idleSequences.splice(sharedLengths.indexOf(findMax(sharedLengths)), 1)[0];
  }

  const complete: CompleteFunction = async (request, signal, onText) => {
    signal.throwIfAborted();
    const { temperature, topK = 0, topP = 1, minP = 0, seed, stopTexts } = request;
    const prefix = encode(request);
    // Keep one position free: when the context is full, node-llama-cpp drops the start of the prompt.
    const maxTokens = Math.min(request.maxTokens, contextSize - 1 - prefix.length);
    if (maxTokens < 1) {
      throw new LimitError(`A prompt of ${prefix.length} tokens does not fit the context of ${contextSize}`);
    }
    const sequence = acquireSequence(prefix);
    try {
      // The last token is always evaluated again, to get its logits.
      await sequence.adaptStateToTokens(prefix.slice(0, -1), false);
      const sampling = { temperature, topK, topP, minP, seed, yieldEogToken: true };
      const tokens: Token[] = [];
      let completion = createCompletion("", "length");
      for await (const token of sequence.evaluate(prefix.slice(sequence.nextTokenIndex), sampling)) {
        signal.throwIfAborted();
        tokens.push(token);
        if (model.isEogToken(token)) completion.stop = "stop";
        else completion = createCompletion(model.detokenize(tokens, true, prefix), "length", stopTexts);
        if (completion.stop === "stop" || tokens.length === maxTokens) break;
        if (request.isStreaming && onText(completion.text) === STOP_DECODING) break;
      }
      return { ...completion, promptTokens: prefix.length, completionTokens: tokens.length };
    } finally {
      idleSequences.push(sequence);
    }
  };
  return { prefillsThink, complete: (...args) => limit(complete, ...args) };
}
