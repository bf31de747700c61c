// Formats metrics for the terminal and the report. It has no runtime imports, so the command line loads it eagerly.
import type { Estimate } from "./statistics.ts";

/** Every metric's heading, in the order shown. */
export const METRIC_LABELS: Record<string, string> = {
  score: "Score",
  rating: "Rating",
  winRate: "Win rate",
  controlledWinRate: "Style-controlled",
  distinct: "Distinct",
  utility: "Utility",
  emb: "Emb",
  ead: "EAD",
  classes: "Classes",
  distinct1: "Distinct-1",
  distinct2: "Distinct-2",
  distinct3: "Distinct-3",
  distinct4: "Distinct-4",
  words: "Words",
};

/** The columns of the paper's table that some row has, and length. */
export function listMetricColumns(rows: readonly { metrics: Record<string, Estimate> }[]): string[] {
  return Object.keys(METRIC_LABELS).filter((key) => !/\d$/.test(key) && rows.some(({ metrics }) => key in metrics));
}

export function formatMetric(metric: string, value: number, signed = false): string {
  if (!Number.isFinite(value)) return "-";
  const digitCount = { rating: 0, words: 1, winRate: 1, controlledWinRate: 1 }[metric] ?? 2;
  const rounded = Number(value.toFixed(digitCount));
  return (signed && rounded > 0 ? "+" : "") + rounded.toFixed(digitCount);
}

export function formatInterval(metric: string, { low, high }: Estimate): string {
  return `[${formatMetric(metric, low)}, ${formatMetric(metric, high)}]`;
}

/** With fewer prompts, the bootstrap's intervals are far too narrow to decide anything. */
export const MIN_PROMPT_COUNT = 10;

export function isSignificant({ low, high }: Estimate, promptCount: number): boolean {
  return promptCount >= MIN_PROMPT_COUNT && (low > 1e-9 || high < -1e-9);
}

export const COMPARISON_LEGEND = `Brackets are 95% bootstrap intervals over prompts, and seeds where pooled; differences are paired by prompt. \
A * marks a difference whose interval excludes 0, given at least ${MIN_PROMPT_COUNT} prompts.`;
