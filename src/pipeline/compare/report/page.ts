// The comparison as one HTML file, with no scripts or external resources.

import {
  COMPARISON_LEGEND,
  formatInterval,
  formatMetric,
  isSignificant,
  listMetricColumns,
  METRIC_LABELS,
} from "../../../metrics/labels.ts";
import type { ComparedRun } from "../compared-run.ts";
import type { ComparedBenchmark, Comparison } from "../comparison.ts";
import { getColourClass, renderLineChart, renderScatterPlot } from "./charts.ts";
import { type Content, type Html, html } from "./html.ts";
import { markRepeats } from "./repeats.ts";
import { STYLE } from "./style.ts";

const CURVES = [
  ["sft", "loss", "Cold start: loss"],
  ["rl", "reward", "RL: reward"],
  ["rl", "quality", "RL: quality"],
  ["rl", "ead", "RL: EAD within a group"],
  ["rl", "kl", "RL: KL from the cold start"],
  ["rl", "completions/mean_length", "RL: sampled tokens in a draft"],
] as const;
const MAX_SUMMARY_LENGTH = 140;

export function renderReport({ benchmarks, runs: names }: Comparison, runs: readonly ComparedRun[]): string {
  const legend = html`<p>${names.map((name) => html`${renderBadge(names, name)} `)}</p>`;
  const renderSection = (title: string, note: Content, parts: Html[], layout = ""): Content =>
    parts.length > 0 && html`<h2>${title}</h2>${note}<div class="${layout}">${parts}</div>`;
  const repeatsNote = html`<p class="note"><mark>Marked</mark> phrases of four words or more recur in another draft of the same column.</p>`;
  const scatterPlots = benchmarks.flatMap((benchmark) => renderTradeOff(benchmark, names));
  const examples = benchmarks.flatMap(({ name }, i) => renderExamples(name, runs, i === 0));
  return html`<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>${names.join(" · ")}</title><style>${STYLE}</style></head><body>
<h1>Quality and diversity</h1><p class="note">${COMPARISON_LEGEND}</p>
${benchmarks.map((benchmark) => renderTable(benchmark, names))}
${renderSection("Quality against diversity", legend, scatterPlots, "charts")}
${renderSection("Training", legend, renderCurves(runs), "charts")}
${renderSection("Drafts", repeatsNote, examples)}
</body></html>
`.markup;
}

function renderBadge(names: readonly string[], name: string): Html {
  return html`<span class="run ${getColourClass(names.indexOf(name))}">${name}</span>`;
}

function renderTable({ name, prompts, rows, warnings, caveats }: ComparedBenchmark, names: readonly string[]): Html {
  const columns = listMetricColumns(rows);
  const body = rows.map(({ run, seeds, metrics, differences }, i) => {
    const values = columns.map(
      (key) =>
        html`<td>${metrics[key] ? html`${formatMetric(key, metrics[key].value)} <small>${formatInterval(key, metrics[key])}</small>` : "–"}</td>`,
    );
    const differenceCells = columns.map((key) => {
      const difference = differences[key];
      const text = difference && `${formatMetric(key, difference.value, true)} ${formatInterval(key, difference)}`;
      return html`<td>${difference && isSignificant(difference, prompts) ? html`<b>* ${text}</b>` : text}</td>`;
    });
    const differenceRow =
      i > 0 && html`<tr class="difference"><th scope="row">vs ${rows[0].run}</th>${differenceCells}</tr>`;
    return html`<tr><th scope="row">${renderBadge(names, run)}${seeds > 1 && html` <small>${seeds} seeds</small>`}</th>${values}</tr>${differenceRow}`;
  });
  const caveatNote =
    caveats.length > 0 && html`<p class="note">Not comparable with the public leaderboard. ${caveats.join(" ")}</p>`;
  return html`<h3>${name} <small>${prompts} prompts</small></h3><div class="scroll"><table>
<thead><tr><th scope="col">Run</th>${columns.map((key) => html`<th scope="col">${METRIC_LABELS[key]}</th>`)}</tr></thead>
<tbody>${body}</tbody></table></div>${warnings.map((warning) => html`<p class="warning">${warning}</p>`)}${caveatNote}`;
}

function renderTradeOff({ name, rows }: ComparedBenchmark, names: readonly string[]): Html[] {
  const findCommonMetric = (keys: string[]): string | undefined =>
    keys.find((key) => rows.every(({ metrics }) => key in metrics));
  const x = findCommonMetric(["distinct", "emb", "ead"]);
  const y = findCommonMetric(["score", "winRate", "utility"]);
  if (!x || !y) return [];
  const points = rows.map(({ run, metrics }) => ({
    series: names.indexOf(run),
    name: run,
    x: metrics[x],
    y: metrics[y],
  }));
  return [renderScatterPlot(name, [METRIC_LABELS[x], METRIC_LABELS[y]], points)];
}

function renderCurves(runs: readonly ComparedRun[]): Html[] {
  return CURVES.flatMap(([stage, key, title]) => {
    const curves = runs.flatMap(({ name, curves }, series) => {
      const points = curves[stage]
        .filter((row) => Number.isFinite(row[key]))
        .map((row) => [row.step, row[key]] as const);
      return points.length > 0 ? { series, name, points } : [];
    });
    return curves.length > 0 ? renderLineChart(title, curves) : [];
  });
}

function renderExamples(benchmark: string, runs: readonly ComparedRun[], isExpanded: boolean): Html[] {
  const names = runs.map(({ name }) => name);
  const examples = runs.map(({ evaluations }) => evaluations.find(({ name }) => name === benchmark)?.examples ?? []);
  const prompts = [...new Map(examples.flat().map(({ id, prompt }) => [id, prompt]))];
  return prompts.map(([id, prompt], index) => {
    const columns = examples.map((runExamples, i) => {
      const answers = runExamples.find((example) => example.id === id)?.answers;
      const drafts = answers && markRepeats(answers).map((draft) => html`<div class="draft" dir="auto">${draft}</div>`);
      return drafts && html`<div>${renderBadge(names, names[i])}${drafts}</div>`;
    });
    const summary = [...prompt].slice(0, MAX_SUMMARY_LENGTH).join("");
    const fullPrompt = summary !== prompt && html`<div class="draft" dir="auto">${prompt}</div>`;
    return html`<details${isExpanded && index === 0 && " open"}><summary><small>${benchmark}</small> ${summary}${fullPrompt && "…"}</summary>
${fullPrompt}<div class="drafts">${columns}</div></details>`;
  });
}
