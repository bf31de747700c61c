// The workloads' rollout: the product's branching and selector, over continuations of a fixed length.
import { branch, DEFAULT_ASPECTS, ngramSelector } from "../src/index.ts";

const appendContinuation = (trace, { tokens, logprobs }) => ({
  tokens: trace.tokens.concat(tokens),
  trained: trace.trained.concat(tokens.map((_, i) => trace.tokens.length + i)),
  logprobs: trace.logprobs.concat(logprobs),
});

/** `sampler` has the engine's `sample`. Returns the group's eight sequences. */
export async function generateRolloutGroup(sampler, prompt, workload) {
  let seed = prompt[0] * 100_000;
  const createRequest = ({ tokens }, count, maxTokens) => ({
    prefix: tokens,
    seeds: Array.from({ length: count }, () => seed++),
    maxTokens,
    temperature: 1,
    stops: [],
  });
  const planner = {
    start: { tokens: prompt, trained: [], logprobs: [] },
    async propose(parents, _aspect, count) {
      const sampled = await sampler.sample(
        parents.map((parent) => createRequest(parent, count, workload.aspectTokens)),
      );
      return sampled.map((children, i) =>
        children.map((child) => ({
          text: child.tokens.join(" "),
          units: child.tokens,
          closed: true,
          state: appendContinuation(parents[i], child),
        })),
      );
    },
  };
  const { branchFactor, perParent } = workload;
  const aspects = DEFAULT_ASPECTS.slice(0, workload.aspects);
  const { plans } = await branch(planner, { aspects, groupSize: 8, branchFactor, perParent, selector: ngramSelector });
  const completions = await sampler.sample(plans.map((plan, i) => createRequest(plan, 1, workload.finish[i])));
  return plans.map((plan, i) => appendContinuation(plan, completions[i][0]));
}
