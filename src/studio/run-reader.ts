// Reads the data of the Runs view from the run directories, whichever process writes them.
import { statSync } from "node:fs";
import { basename, dirname, isAbsolute } from "node:path";
import { type Config, type Evaluation, readEvaluations, readMetrics } from "../index.ts";
import { formatInterval, formatMetric, listMetricColumns, METRIC_LABELS } from "../metrics/labels.ts";
import { findCheckpoint, getRolloutPath, isRunLocked, readRollouts } from "../pipeline/internal.ts";
import { getErrorMessage } from "../util/errors.ts";
import { createDraftSet } from "./draft-set.ts";
import type { Curves, ResultTable, RunDetail, RunState, RunSummary, StageName, StepDetail } from "./protocol.ts";
import { isActive, type RunJob, type RunManager } from "./run-manager.ts";
import type { RunsDirectory } from "./runs-directory.ts";

const RESULT_FILE = "result.json";
const CHARTED_METRICS: Record<StageName, string[]> = {
  sft: ["step", "loss", "step_time"],
  rl: ["step", "quality", "ead", "kl", "completions/mean_length", "well_formed", "step_time"],
};

export class RunReader {
  private readonly runsDirectory: RunsDirectory;
  private readonly runManager: RunManager;

  constructor(runsDirectory: RunsDirectory, runManager: RunManager) {
    this.runsDirectory = runsDirectory;
    this.runManager = runManager;
  }

  listRuns(): Promise<RunSummary[]> {
    const names = [...new Set([...this.runsDirectory.listRuns(), ...this.runManager.jobs.keys()])].sort();
    const summaries = names.map((name) =>
      this.readSummary(name).catch(
        (error): RunSummary => ({ name, state: "failed", revision: "", notes: [], error: getErrorMessage(error) }),
      ),
    );
    return Promise.all(summaries);
  }

  async readDetail(name: string): Promise<RunDetail> {
    if (!this.runManager.jobs.has(name)) this.runsDirectory.requireRun(name);
    const [sft, rl] = await Promise.all([this.readCurves(name, "sft"), this.readCurves(name, "rl")]);
    this.listResultPaths(name); // Validates the paths that readEvaluations opens.
    const evaluations = await readEvaluations(this.runsDirectory.resolvePath(name));
    return { curves: { sft, rl }, tables: evaluations.map(createResultTable) };
  }

  async readStep(name: string, step: number): Promise<StepDetail> {
    const stageDirectory = this.runsDirectory.resolvePath(this.runsDirectory.requireRun(name), "rl");
    this.runsDirectory.resolvePath(getRolloutPath(stageDirectory, step)); // Validates the path that readRollouts opens.
    const groups = (await readRollouts(stageDirectory, step)).map(({ prompt, rounds, samples }) => ({
      prompt: prompt.instruction,
      rounds,
      ...createDraftSet(samples),
    }));
    return { aspects: (await this.runManager.readConfig(name))?.format.aspects ?? [], groups };
  }

  private async readSummary(name: string): Promise<RunSummary> {
    const job = this.runManager.jobs.get(name);
    const config = await this.runManager.readConfig(name);
    const model = config && (isAbsolute(config.model) ? basename(config.model) : config.model);
    const files = [this.getMetricsPath(name, "sft"), this.getMetricsPath(name, "rl"), ...this.listResultPaths(name)];
    const stats = files.map((file) => statSync(file, { throwIfNoEntry: false }));
    const state = await this.readState(name, config, job);
    return {
      name,
      state,
      description: config && `${model} · ${config.rl ? basename(config.rl.method) : "cold start"}`,
      revision: stats.map((stat) => stat && `${stat.size}@${stat.mtimeMs}`).join(),
      progress: job && isActive(job) ? job.progress : undefined,
      notes: job?.notes ?? [],
      error: state === "failed" ? job?.error : undefined,
    };
  }

  /** Without an active job, the state comes from the run directory: another process may have resumed the run. */
  private async readState(name: string, config?: Config, job?: RunJob): Promise<RunState> {
    if (job && isActive(job)) return job.state;
    if (!this.runsDirectory.hasEntry(name, "run.json")) return job?.state ?? "results";
    if (await isRunLocked(this.runsDirectory.resolvePath(name))) return "elsewhere";
    if (await this.isFinished(name, config)) return "finished";
    return job?.state === "failed" ? "failed" : "stopped";
  }

  /** Whether the last stage has reached its last step, and the configured `check` and `eval` have results. */
  private async isFinished(name: string, config?: Config): Promise<boolean> {
    const checkpoint = await findCheckpoint(this.runsDirectory.resolvePath(name));
    const isInLastStage = checkpoint && basename(dirname(checkpoint.directory)) === (config?.rl ? "rl" : "sft");
    if (!isInLastStage || checkpoint.metadata.step !== checkpoint.metadata.steps) return false;
    if (config?.rl && config.check && !this.runsDirectory.hasEntry(name, "check", "after.json")) return false;
    return (config?.eval ?? []).every((evaluation) =>
      this.runsDirectory.hasEntry(name, "eval", evaluation.name ?? evaluation.benchmark, RESULT_FILE),
    );
  }

  private async readCurves(name: string, stage: StageName): Promise<Curves> {
    const rows = await readMetrics(dirname(this.getMetricsPath(name, stage)));
    return Object.fromEntries(CHARTED_METRICS[stage].map((key) => [key, rows.map((row) => row[key] ?? null)]));
  }

  private getMetricsPath(name: string, stage: StageName): string {
    return this.runsDirectory.resolvePath(name, stage, "metrics.jsonl");
  }

  /** Throws if a result file is a symbolic link to a path outside the runs directory. */
  private listResultPaths(name: string): string[] {
    // eval/ also contains the cache file, which is not an evaluation.
    const finished = this.runsDirectory
      .listEntries(name, "eval")
      .filter((entry) => this.runsDirectory.hasEntry(name, "eval", entry, RESULT_FILE));
    return finished.map((entry) => this.runsDirectory.resolvePath(name, "eval", entry, RESULT_FILE));
  }
}

function createResultTable({ name, metrics, counts, caveats, staleWarning }: Evaluation): ResultTable {
  const keys = listMetricColumns([{ metrics }]);
  const failures = `Broken drafts: ${counts.brokenDrafts}. Failed judgments: ${counts.failedJudgments}`;
  return {
    title: name,
    cells: Object.fromEntries(
      keys.map((key) => [
        METRIC_LABELS[key],
        { value: formatMetric(key, metrics[key].value), interval: formatInterval(key, metrics[key]) },
      ]),
    ),
    notes: [
      ...(staleWarning ? [staleWarning] : []),
      `${counts.prompts} prompts, ${counts.drafts} drafts. ${failures}.`,
      ...caveats,
    ],
  };
}
