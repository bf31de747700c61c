// The page of one run, with the curves of the overlaid runs.
import type { VNode } from "preact";
import { useMemo, useRef, useState } from "preact/hooks";
import { getErrorMessage } from "../../util/errors.ts";
import type { RunDetail, RunState, RunSummary, StageName } from "../protocol.ts";
import { fetchJson, getRunPath, useFetch } from "./api.ts";
import { Chart } from "./chart.tsx";
import { BusyIndicator, EmptyState, ErrorAlert } from "./components.tsx";
import { Evaluations } from "./evaluations.tsx";
import { Step } from "./step.tsx";

export const STATE_LABELS: Record<RunState, string> = {
  running: "Running",
  stopping: "Stopping",
  elsewhere: "Running in another process",
  stopped: "Stopped",
  failed: "Failed",
  finished: "Finished",
  results: "Evaluations only",
};

const STAGES: Record<StageName, { title: string; charts: Record<string, string> }> = {
  rl: {
    title: "RL",
    charts: {
      quality: "Quality",
      ead: "Diversity (EAD)",
      kl: "KL to the reference",
      "completions/mean_length": "Sampled tokens a draft",
      well_formed: "Format rate",
      step_time: "Seconds per step",
    },
  },
  sft: { title: "Cold start", charts: { loss: "Loss", step_time: "Seconds per step" } },
};

export type ColouredRun = RunSummary & { hue: number };
type DetailedRun = ColouredRun & RunDetail;

/** The first of `runs` is the one that is open. */
export function RunPage({ runs, onChanged }: { runs: ColouredRun[]; onChanged(): void }): VNode {
  const [run] = runs;
  const [step, setStep] = useState<number>();
  // A run's detail is fetched again only when its revision changes.
  const detailCache = useRef(new Map<string, RunDetail & { revision: string }>());
  async function fetchDetail(summary: ColouredRun): Promise<DetailedRun> {
    const { name, revision } = summary;
    const cachedDetail = detailCache.current.get(name);
    const detail =
      cachedDetail?.revision === revision
        ? cachedDetail
        : { ...(await fetchJson<RunDetail>(getRunPath(name))), revision };
    detailCache.current.set(name, detail);
    return { ...summary, ...detail };
  }
  const key = JSON.stringify(runs.map(({ name, revision, hue }) => [name, revision, hue]));
  const { value: details, error } = useFetch(() => Promise.all(runs.map(fetchDetail)), key);
  const lastStep = details?.[0].curves.rl.step.at(-1);
  const isEmpty = details?.every(
    ({ curves, tables }) => curves.sft.step.length + curves.rl.step.length + tables.length === 0,
  );
  return (
    <>
      <RunHeader run={run} onChanged={onChanged} />
      <ErrorAlert>{error}</ErrorAlert>
      {!details && !error && <BusyIndicator>Reading the run…</BusyIndicator>}
      {isEmpty && (
        <EmptyState title="No steps yet">
          <p>Charts appear with the first step, once the model and the data are loaded.</p>
        </EmptyState>
      )}
      {details && <Charts stage="rl" details={details} onStep={setStep} />}
      {details && <Charts stage="sft" details={details} />}
      {details && !isEmpty && <Evaluations details={details} />}
      {lastStep && <Step run={run.name} selectedStep={step} lastStep={lastStep} onSelect={setStep} />}
    </>
  );
}

function RunHeader({ run, onChanged }: { run: RunSummary; onChanged(): void }): VNode {
  const { name, state, description, progress, notes, error } = run;
  const [actionError, setActionError] = useState<string>();
  async function sendAction(action: "stop" | "resume"): Promise<void> {
    setActionError(await fetchJson(`${getRunPath(name)}/${action}`, {}).then(() => undefined, getErrorMessage));
    onChanged();
  }
  return (
    <header class="run">
      <div class="heading">
        <h2>{name}</h2>
        <span class={`state ${state}`} role="status">
          {STATE_LABELS[state]}
        </span>
        <span class="hint">{description}</span>
        {state === "running" && (
          <button type="button" onClick={() => sendAction("stop")}>
            Stop
          </button>
        )}
        {(state === "stopped" || state === "failed") && (
          <button type="button" class="primary" onClick={() => sendAction("resume")}>
            Resume
          </button>
        )}
      </div>
      {progress && (
        <label class="progress">
          <progress value={progress.done} max={progress.total} />
          {progress.task}: {progress.done.toLocaleString()} of {progress.total.toLocaleString()} {progress.unit}
        </label>
      )}
      <ErrorAlert>{actionError ?? error}</ErrorAlert>
      {notes.length > 0 && (
        <details>
          <summary>
            Messages ({notes.length}): {notes.at(-1)}
          </summary>
          <p>{notes.join("\n")}</p>
        </details>
      )}
    </header>
  );
}

function Charts({
  stage,
  details,
  onStep,
}: {
  stage: StageName;
  details: DetailedRun[];
  onStep?(step: number): void;
}): VNode | null {
  const { title, charts } = STAGES[stage];
  const lines = useMemo(
    () =>
      details
        .map(({ name, hue, curves }) => ({ name, hue, curves: curves[stage] }))
        .filter(({ curves }) => curves.step.length > 0),
    [details, stage],
  );
  if (lines.length === 0) return null;
  return (
    <section aria-label={title}>
      <div class="heading">
        <h3>{title}</h3>
        <span class="hint">
          Drag to zoom, and double-click to go back.{onStep && " Click a step to open its groups below."}
        </span>
      </div>
      <div class="charts">
        {Object.entries(charts).map(([metric, name]) => (
          <Chart key={metric} title={name} metric={metric} lines={lines} onStep={onStep} />
        ))}
      </div>
    </section>
  );
}
