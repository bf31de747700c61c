// Adapts the local engine and prefix servers to `TextModel`.

import type { PrefixServer } from "../clients/openai/prefix.ts";
import {
  type Completion,
  createCompletion,
  type TextModel,
  type TextRequest,
  trimIncompleteUtf8,
} from "../clients/text-model.ts";
import type { SampleRequest } from "../engine/types.ts";
import { joinSegments, type Segment } from "../method/format.ts";
import type { Message } from "../method/prompt.ts";
import { CONTINUATION } from "../model/tokenizer/tokenizer.ts";
import type { RolloutGenerator } from "../rollout/generator.ts";
import { mapFailFast } from "../util/abort.ts";

export function createLocalTextModel({ sampler, renderer: { chat, tokenizer } }: RolloutGenerator): TextModel {
  const decode = (tokens: number[]): string => tokenizer.decode(tokens.filter((id) => !chat.stops.includes(id)));
  // Each segment is encoded separately, so a longer plan extends the shorter one's token ids and reuses its KV cache.
  const encode = (segment: Segment): number | number[] =>
    (typeof segment === "string" ? undefined : tokenizer.idOf(segment.tag)) ??
    tokenizer.encode(CONTINUATION + joinSegments([segment]));

  function toSampleRequest({ messages, prefill, onText, tags, onCount, ...settings }: TextRequest): SampleRequest {
    const sampledTokens = settings.seeds.map((): number[] => []);
    function onToken(index: number, token: number): unknown {
      sampledTokens[index].push(token);
      return onText?.(index, trimIncompleteUtf8(decode(sampledTokens[index])));
    }
    const prefix = [...chat.prompt(messages), ...prefill.flatMap(encode)];
    return { ...settings, prefix, stops: chat.stops, onToken: onText && onToken };
  }

  return async (requests, signal) => {
    const sampleRequests = requests.map(toSampleRequest);
    const results = await sampler.sample(sampleRequests, signal);
    return results.map((continuations, i) => {
      const completionTokens = continuations.flatMap(({ tokens }) => tokens).length;
      requests[i].onCount?.({ promptTokens: sampleRequests[i].prefix.length, completionTokens });
      return continuations.map(({ tokens, stop }) => createCompletion(decode(tokens), stop, requests[i].stopTexts));
    });
  };
}

export function createServerTextModel(server: PrefixServer): TextModel {
  // All rounds of a plan pass the same array, so it is rendered once.
  const renderedPrompts = new WeakMap<readonly Message[], Promise<string>>();
  async function complete({ messages, prefill, ...settings }: TextRequest, signal: AbortSignal): Promise<Completion[]> {
    const renderedPrompt = renderedPrompts.getOrInsertComputed(messages, () => server.render(messages, signal));
    return server.complete({ ...settings, prefix: (await renderedPrompt) + joinSegments(prefill) }, signal);
  }
  return (requests, signal) => mapFailFast(requests, complete, signal);
}
