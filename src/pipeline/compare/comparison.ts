// The paper's table: each run's metrics and their differences from the first run's, on the prompts that all runs share.
import { type Evaluation, usesEmbeddings } from "../../eval/harness/results.ts";
import { type Summary, summarizeModels } from "../../eval/summary.ts";
import { sum } from "../../util/numbers.ts";
import type { ComparedRun } from "./compared-run.ts";

export interface ComparedRow extends Summary {
  run: string;
  /** The number of runs that the row averages. */
  seeds: number;
}

export interface ComparedBenchmark {
  name: string;
  /** The number of prompts that all rows share. */
  prompts: number;
  rows: ComparedRow[];
  /** Differences in setup between the rows, and failures. */
  warnings: string[];
  caveats: string[];
}

export interface Comparison {
  runs: string[];
  benchmarks: ComparedBenchmark[];
  report?: string;
}

export function compareBenchmark(name: string, runs: readonly ComparedRun[]): ComparedBenchmark {
  const pool = runs.flatMap(({ name: run, evaluations }) =>
    evaluations.filter((evaluation) => evaluation.name === name).map((evaluation) => ({ ...evaluation, run })),
  );
  const resultsById = pool.map(({ perPrompt }) => new Map(perPrompt.map((result) => [result.id, result])));
  const sharedIds = [...resultsById[0].keys()].filter((id) => resultsById.every((results) => results.has(id)));
  const indicesByRun = Map.groupBy(pool.keys(), (i) => pool[i].run);
  const summaries = summarizeModels(
    pool.map(({ model }, i) => ({ model, perPrompt: sharedIds.flatMap((id) => resultsById[i].get(id) ?? []) })),
    [...indicesByRun.values()],
  );

  const warnings = [
    ...new Set(pool.flatMap(({ run, staleWarning }) => (staleWarning ? `${run}: ${staleWarning}` : []))),
  ];
  if (resultsById.some(({ size }) => size > sharedIds.length))
    warnings.push(`Only the ${sharedIds.length} prompts that all runs share count.`);
  if (indicesByRun.size < runs.length)
    warnings.push(`Only ${[...indicesByRun.keys()].join(", ")} had this evaluation.`);
  // Matches are pooled, so their opponents may differ.
  const { opponents: _, ...setups } = Object.assign({}, ...pool.map(({ setup }) => setup));
  for (const key of Object.keys(setups)) {
    const values = new Set(pool.flatMap(({ setup }) => setup[key] ?? []));
    if (values.size > 1)
      warnings.push(`The runs differ in ${key}, so their metrics are not comparable: ${[...values].join(" | ")}.`);
  }
  // Release 0.1.0 embedded only the start of each text, and did not record `embedderInput`.
  const truncatedRuns = new Set(
    pool.flatMap(({ run, setup }) => (usesEmbeddings(setup) && !setup.embedderInput ? run : [])),
  );
  if (truncatedRuns.size > 0 && setups.embedderInput) {
    warnings.push(
      `${[...truncatedRuns].join(", ")}: the embedder read only the start of each answer, so Emb and classes are not comparable. Evaluate again.`,
    );
  }
  for (const [run, seeds] of indicesByRun) {
    const sumCounts = (key: keyof Evaluation["counts"]): number => sum(seeds.map((i) => pool[i].counts[key]));
    if (sumCounts("brokenDrafts") > 0)
      warnings.push(`${run}: ${sumCounts("brokenDrafts")} of ${sumCounts("drafts")} drafts were malformed.`);
    if (sumCounts("failedJudgments") > 0)
      warnings.push(`${run}: ${sumCounts("failedJudgments")} of ${sumCounts("judgments")} judgments failed.`);
  }
  const rows = [...indicesByRun].map(([run, seeds], i) => ({ run, seeds: seeds.length, ...summaries[i] }));
  const caveats = [...new Set(pool.flatMap(({ caveats }) => caveats))];
  return { name, prompts: sharedIds.length, rows, warnings, caveats };
}
