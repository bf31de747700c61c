// The `compare` command: reads evaluated runs, compares them on each benchmark and writes the HTML report.

import { sep } from "node:path";
import { ConflictError, getErrorMessage, InputError, SettingError } from "../../util/errors.ts";
import { replaceFile, resolveUserPath } from "../../util/files.ts";
import {
  appendProvenance,
  CONFLICTS,
  chooseDefaultPath,
  computeSourceIds,
  findTextConflict,
} from "../../util/overwrite.ts";
import type { JobOptions } from "../../util/progress.ts";
import { readComparedRun } from "./compared-run.ts";
import { type Comparison, compareBenchmark } from "./comparison.ts";
import { renderReport } from "./report/page.ts";

export interface CompareOptions extends JobOptions {
  /**
   * Run directories, output directories of `evaluate`, or directories of runs that differ only by seed, which are
   * pooled. The first is the baseline.
   */
  runs: readonly string[];
  /** The HTML file to write. `true` means comparison.html, numbered if that name is taken. */
  report?: string | true;
}

export async function compare({ runs: paths, report, signal, onProgress }: CompareOptions): Promise<Comparison> {
  const directories = paths.map(resolveUserPath);
  if (directories.length === 0 || new Set(directories).size < directories.length)
    throw new SettingError(`runs must name at least one run, and each only once; received ${JSON.stringify(paths)}`);
  const runs = await Promise.all(
    getUniqueSuffixes(directories).map((name, i) => readComparedRun(name, directories[i])),
  );
  const names = [...new Set(runs.flatMap(({ evaluations }) => evaluations.map(({ name }) => name)))];
  const benchmarks = names.map((name, i) => {
    signal?.throwIfAborted();
    onProgress?.({ type: "progress", task: "Resampling", done: i + 1, total: names.length, unit: "steps" });
    return compareBenchmark(name, runs);
  });
  const [sourceId] = computeSourceIds([directories.toSorted()]);
  const reportPath = report ? await chooseReportPath(report, sourceId) : undefined;
  const comparison = { runs: runs.map(({ name }) => name), benchmarks, report: reportPath };
  if (reportPath) {
    const page = appendProvenance(renderReport(comparison, runs), sourceId, (text) => `<!-- ${text} -->`);
    await replaceFile(reportPath, page).catch((cause) => {
      throw new InputError(`The report cannot be written to ${reportPath}: ${getErrorMessage(cause)}`, { cause });
    });
  }
  return comparison;
}

async function chooseReportPath(report: string | true, sourceId: string): Promise<string> {
  if (report === true) {
    return chooseDefaultPath(
      resolveUserPath("comparison"),
      ".html",
      async (path) => !(await findTextConflict(path, sourceId)),
    );
  }
  const path = resolveUserPath(report);
  const conflict = await findTextConflict(path, sourceId);
  if (conflict) throw new ConflictError(`${path} ${CONFLICTS[conflict]}: choose another report file, or delete it`);
  return path;
}

/** The shortest path suffixes that are all distinct. */
function getUniqueSuffixes(directories: readonly string[]): string[] {
  for (let segmentCount = 1; ; segmentCount++) {
    const names = directories.map((directory) => directory.split(sep).slice(-segmentCount).join("/"));
    if (new Set(names).size === names.length) return names;
  }
}
