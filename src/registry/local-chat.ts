import type { Generate } from "../clients/chat-model.ts";
import type { RolloutGenerator } from "../rollout/generator.ts";
import { InputError } from "../util/errors.ts";

/** Adapts a model on the local engine to the chat interface of teachers and judges. */
export function createLocalGenerate({ sampler, renderer }: RolloutGenerator): Generate {
  const { chat, tokenizer, thinkPrefill } = renderer;
  return async ({ messages, maxTokens, seed = 0, temperature, topK, topP, minP, onText }, signal) => {
    const prefix = renderer.encodeMessages(messages);
    const reply: number[] = [];
    const decodeReply = (): string => thinkPrefill + tokenizer.decode(reply);
    function onToken(_: number, token: number): void {
      if (chat.stops.includes(token)) return;
      reply.push(token);
      onText?.(decodeReply());
    }
    const request = { prefix, seeds: [seed], maxTokens, stops: chat.stops, temperature, topK, topP, minP, onToken };
    try {
      const [[{ tokens, stop }]] = await sampler.sample([request], signal);
      return { text: decodeReply(), stop, promptTokens: prefix.length, completionTokens: tokens.length };
    } catch (error) {
      if (error instanceof InputError) return { failure: error.message };
      throw error;
    }
  };
}
