import { readFileSync } from "node:fs";
import { expect } from "vitest";

export const WORKED_EXAMPLES = JSON.parse(readFileSync(new URL("fixtures/worked.json", import.meta.url), "utf8"));
export const SEEDED = { seed: 1, numRuns: 200 };
export const DEFAULT_REWARD = { preset: "default", diversityWeight: 0.6, threshold: 10 } as const;

export function createSample(answer: string, quality?: number, more = {}) {
  return { plan: {}, reasoning: "", answer, cut: false, quality, logprob: -1, ...more };
}

export const closeTo = (values: number[]) => values.map((value) => expect.closeTo(value, 8));
