// Aggregates per-prompt metrics by model. All models share the bootstrap resamples, so differences are paired.

import { METRIC_LABELS } from "../metrics/labels.ts";
import { computeEstimate, type Estimate, generateResamples, sumAt } from "../metrics/statistics.ts";
import { mean, range } from "../util/numbers.ts";
import { createRandom } from "../util/random.ts";
import { computeRatings, type Match } from "./benchmarks/rating.ts";
import { computeControlledWinRates } from "./benchmarks/style-control.ts";
import type { PromptResult } from "./harness/results.ts";

export interface ModelResults {
  model: string;
  /** The same prompts in the same order for every model. */
  perPrompt: readonly PromptResult[];
}

export interface Summary {
  metrics: Record<string, Estimate>;
  /** Differences from the first row. Empty for the first row. */
  differences: Record<string, Estimate>;
}

/** Each model's metric over the prompts at `promptIndices`; NaN where it has none. */
type Statistic = (promptIndices: Int32Array) => number[];

/** The resample count for metrics that fit a model on each resample. */
const FIT_RESAMPLE_COUNT = 500;

/** Each of `rows` indexes models of `pool` that differ only by seed. They are averaged, and resampled too. */
export function summarizeModels(pool: readonly ModelResults[], rows = pool.map((_, i) => [i])): Summary[] {
  const promptCount = pool[0].perPrompt.length;
  const summaries: Summary[] = rows.map(() => ({ metrics: {}, differences: {} }));
  const fittedStatistics: Record<string, Statistic> = {
    rating: createRatingStatistic(pool),
    controlledWinRate: createWinRateStatistic(pool),
  };
  for (const metric of Object.keys(METRIC_LABELS)) {
    const statistic = fittedStatistics[metric] ?? createMeanStatistic(pool, metric);
    const pointEstimates = statistic(Int32Array.from(range(promptCount)));
    const values = rows.map((seeds) => mean(seeds.map((seed) => pointEstimates[seed])));
    if (!values.some(Number.isFinite)) continue;
    const resampleCount = metric in fittedStatistics ? FIT_RESAMPLE_COUNT : undefined;
    const promptResamples = Array.from(generateResamples(promptCount, resampleCount), statistic);
    const bootstrapValues = rows.map((seeds, row) => {
      const random = createRandom("seeds", row);
      return promptResamples.map((modelValues) =>
        mean(seeds.map(() => modelValues[seeds[Math.floor(random() * seeds.length)]])),
      );
    });
    for (const [i, { metrics, differences }] of summaries.entries()) {
      if (!Number.isFinite(values[i])) continue;
      metrics[metric] = computeEstimate(values[i], bootstrapValues[i]);
      if (i === 0 || !Number.isFinite(values[0])) continue;
      const pairedDifferences = bootstrapValues[i].map((value, draw) => value - bootstrapValues[0][draw]);
      differences[metric] = computeEstimate(values[i] - values[0], pairedDifferences);
    }
  }
  return summaries;
}

/** A prompt counts only if it has `metric` for every model that reports `metric` at all. */
function createMeanStatistic(pool: readonly ModelResults[], metric: string): Statistic {
  const modelsWithMetric = pool.filter(({ perPrompt }) => perPrompt.some(({ values }) => metric in values));
  const columns = pool.map(({ perPrompt }) => {
    const weights = Float64Array.from(perPrompt, ({ values, weights }, i) =>
      metric in values && modelsWithMetric.every((other) => metric in other.perPrompt[i].values)
        ? (weights?.[metric] ?? 1)
        : 0,
    );
    return { weights, totals: weights.map((weight, i) => weight && weight * perPrompt[i].values[metric]) };
  });
  return (promptIndices) =>
    columns.map(({ totals, weights }) => sumAt(totals, promptIndices) / sumAt(weights, promptIndices));
}

function createWinRateStatistic(pool: readonly ModelResults[]): Statistic {
  const byPrompt = pool[0].perPrompt.map((_, promptIndex) =>
    pool.flatMap(({ perPrompt }, model) => {
      const { values, weights, style } = perPrompt[promptIndex];
      return style && weights ? { model, count: weights.winRate, winRate: values.winRate / 100, features: style } : [];
    }),
  );
  return (promptIndices) => {
    const battles = [...promptIndices].flatMap((promptIndex) => byPrompt[promptIndex]);
    const rates = battles.length > 0 ? computeControlledWinRates(battles, pool.length) : [];
    return pool.map((_, i) => (battles.some(({ model }) => model === i) ? 100 * rates[i] : Number.NaN));
  };
}

/** Pools all models' matches. If several have the same pairing on a prompt, only the first model's count. */
function createRatingStatistic(pool: readonly ModelResults[]): Statistic {
  const getPairingKey = ({ a, b }: Match): string => JSON.stringify([a, b].sort());
  const byPrompt = pool[0].perPrompt.map((_, promptIndex) =>
    pool.reduce((kept: Match[], { perPrompt }) => {
      const knownPairings = new Set(kept.map(getPairingKey));
      const { matches = [] } = perPrompt[promptIndex];
      return kept.concat(matches.filter((match) => !knownPairings.has(getPairingKey(match))));
    }, []),
  );
  return (promptIndices) => {
    const ratings = computeRatings([...promptIndices].flatMap((promptIndex) => byPrompt[promptIndex]));
    return pool.map(({ model }) => ratings.get(model) ?? Number.NaN);
  };
}
