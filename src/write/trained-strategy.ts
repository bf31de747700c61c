// The strategy for a trained run on the local engine. It uses the generator that produced the run's rollouts.

import { trimIncompleteUtf8 } from "../clients/text-model.ts";
import type { Sampler } from "../engine/types.ts";
import { RolloutGenerator } from "../rollout/generator.ts";
import { sum } from "../util/numbers.ts";
import type { WriterStrategy } from "./strategy.ts";

export function createTrainedStrategy({ sampler, renderer }: RolloutGenerator): WriterStrategy {
  return {
    trained: true,
    aspects: renderer.format.aspects,
    async write({ prompt, n, seed, sampling, maxTokens, planning, signal, onDraft, onCount }) {
      const countingSampler: Sampler = {
        async sample(requests, signal) {
          const results = await sampler.sample(requests, signal);
          for (const [i, continuations] of results.entries()) {
            const completionTokens = sum(continuations.map(({ tokens }) => tokens.length));
            onCount({ promptTokens: requests[i].prefix.length, completionTokens });
          }
          return results;
        },
      };
      function onResponse(index: number, response: readonly number[]): unknown {
        const { plan, reasoning, answer } = renderer.parse(response, false);
        return onDraft?.(index, { plan, reasoning: trimIncompleteUtf8(reasoning), answer: trimIncompleteUtf8(answer) });
      }
      const generator = new RolloutGenerator(countingSampler, renderer);
      const settings = { ...sampling, maxTokens, seed, signal, onResponse: onDraft && onResponse };
      const { drafts, rounds } = planning
        ? await generator.branch(prompt, planning, settings)
        : { drafts: await generator.sample(prompt, n, settings), rounds: [] };
      return { drafts: drafts.map(({ trace, ...draft }) => draft), rounds };
    },
  };
}
