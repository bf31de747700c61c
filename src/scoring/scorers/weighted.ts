import { mapFailFast } from "../../util/abort.ts";
import { SettingError } from "../../util/errors.ts";
import { sum } from "../../util/numbers.ts";
import type { Answered, Scorer } from "../types.ts";

/** Σ weight × raw score. An answer that any part failed on has no score. Closing it closes the parts. */
export function createWeightedScorer(parts: readonly { scorer: Scorer; weight: number }[]): Scorer {
  const activeParts = parts.filter(({ weight }) => weight !== 0);
  if (activeParts.length === 0 || !activeParts.every(({ weight }) => Number.isFinite(weight))) {
    throw new SettingError("A weighted sum of scorers needs finite weights, and at least one that is not 0");
  }
  return {
    name: activeParts.map(({ scorer, weight }) => `${weight} × ${scorer.name}`).join(" + "),
    async score(items: readonly Answered[], signal?: AbortSignal): Promise<(number | undefined)[]> {
      const scores = await mapFailFast(activeParts, ({ scorer }, signal) => scorer.score(items, signal), signal);
      return items.map((_, item) => {
        const total = sum(activeParts.map(({ weight }, part) => weight * (scores[part][item] ?? Number.NaN)));
        return Number.isFinite(total) ? total : undefined;
      });
    },
    async close(): Promise<void> {
      await Promise.all(parts.map(({ scorer }) => scorer.close()));
    },
  };
}
