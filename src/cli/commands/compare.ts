import type { Command } from "@commander-js/extra-typings";
import type { Comparison } from "../../index.ts";
import {
  COMPARISON_LEGEND,
  formatInterval,
  formatMetric,
  isSignificant,
  listMetricColumns,
  METRIC_LABELS,
} from "../../metrics/labels.ts";
import { runJob } from "../job.ts";
import { formatExamples, JSON_OPTION } from "../options.ts";
import { formatTable } from "../text.ts";
import { formatCaveats } from "./eval-text.ts";

export function addCompareCommand(program: Command): void {
  program
    .command("compare")
    .description("Compare the evaluation results of several runs, and mark the significant differences.")
    .argument(
      "<runs...>",
      "run directories, directories with one run per seed, or output directories of eval; the first is the baseline",
    )
    .option("-o, --report <file>", "path of the HTML report (default: comparison.html, numbered if it exists)")
    .option(...JSON_OPTION)
    .addHelpText("after", formatExamples("compare runs/grpo runs/dpwriter"))
    .action((runs, flags) =>
      runJob(flags, formatComparison, (api, job) => api.compare({ ...job, runs, report: flags.report ?? true })),
    );
}

function formatComparison({ benchmarks, report }: Comparison): string {
  const tables = benchmarks.map(({ name, prompts, rows, warnings, caveats }) => {
    const columns = listMetricColumns(rows);
    const body = rows.flatMap(({ run, seeds, metrics, differences }, i) => {
      const values = columns.map((key) =>
        metrics[key] ? `${formatMetric(key, metrics[key].value)} ${formatInterval(key, metrics[key])}` : "-",
      );
      const changes = columns.map((key) => {
        const change = differences[key];
        return change
          ? `${isSignificant(change, prompts) ? "* " : ""}${formatMetric(key, change.value, true)} ${formatInterval(key, change)}`
          : "";
      });
      return [
        [seeds > 1 ? `${run} (${seeds} seeds)` : run, ...values],
        ...(i > 0 ? [[`  vs ${rows[0].run}`, ...changes]] : []),
      ];
    });
    const header = [`${name}, ${prompts} prompts`, ...columns.map((key) => METRIC_LABELS[key])];
    return [formatTable([header, ...body]), ...warnings, ...formatCaveats(caveats)].join("\n");
  });
  return [...tables, COMPARISON_LEGEND, `The report is in ${report}`].join("\n\n");
}
