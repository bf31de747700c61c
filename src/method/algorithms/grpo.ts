import type { Method } from "../group.ts";

/** Plain sampling, rewarded for quality alone. */
export const grpo: Method = {
  branches: false,
  reward: ({ samples }) => samples.map(({ quality }) => quality),
};
