// Formats evaluation results for `eval`, `diversity`, `compare` and `run`.
import type { Estimate, EvaluationSummary } from "../../index.ts";
import { formatInterval, formatMetric, METRIC_LABELS } from "../../metrics/labels.ts";
import { formatRelativePath, formatTable } from "../text.ts";

/** Copies each metric's value to a top-level key, for scripts that read the `--json` output. */
export function addMetricValues<T extends { metrics: Record<string, Estimate> }>(result: T): T {
  return { ...Object.fromEntries(Object.entries(result.metrics).map(([key, { value }]) => [key, value])), ...result };
}

/** Intervals are computed over prompts, so they are omitted if `promptCount` is 1. */
export function formatMetricTable(
  metrics: Record<string, Estimate>,
  setup: Record<string, string>,
  promptCount: number,
): string {
  const rows = Object.entries(metrics).map(([key, estimate]) => [
    METRIC_LABELS[key],
    formatMetric(key, estimate.value),
    formatInterval(key, estimate),
  ]);
  const lines = Object.entries(setup).map(([key, value]) => (key === "ead" ? value : `${key}: ${value}`));
  const cells = [["", "Value", "95% interval"], ...rows].map((row) => row.slice(0, promptCount > 1 ? 3 : 2));
  return [formatTable(cells), lines.join("\n")].filter(Boolean).join("\n\n");
}

export function formatCaveats(caveats: readonly string[]): string[] {
  return caveats.length > 0 ? [["Not comparable with the public leaderboard:", ...caveats].join("\n  ")] : [];
}

export function formatEvaluation(result: EvaluationSummary): string {
  const { name, model, counts, metrics, setup, failures, caveats, output } = result;
  const countLines = [
    counts.drafts > 0 && `${counts.drafts} drafts: ${counts.brokenDrafts} broken, ${counts.cutDrafts} cut off`,
    counts.judgments > 0 && `${counts.judgments} judgments: ${counts.failedJudgments} failed`,
    ...Object.entries(failures)
      .sort((a, b) => b[1] - a[1])
      .slice(0, 5)
      .map(([reason, count]) => `  ${count} × ${reason}`),
  ];
  return [
    `${name}: ${model}, ${counts.prompts} prompts`,
    formatMetricTable(metrics, setup, counts.prompts),
    countLines.filter(Boolean).join("\n"),
    ...formatCaveats(caveats),
    output && `Saved under ${formatRelativePath(output)}`,
  ]
    .filter(Boolean)
    .join("\n\n");
}
