import type { VNode } from "preact";
import { useState } from "preact/hooks";
import type { RunSummary } from "../protocol.ts";
import { fetchJson, useFetch } from "./api.ts";
import { getColour } from "./chart.tsx";
import { BusyIndicator, EmptyState, ErrorAlert } from "./components.tsx";
import { NewRun } from "./new-run.tsx";
import { RunPage, STATE_LABELS } from "./run-page.tsx";
import { useStored } from "./storage.ts";

const POLL_MS = 1000;

export function RunsView(): VNode {
  const [changeCount, setChangeCount] = useState(0);
  const { value, error } = useFetch(() => fetchJson<RunSummary[]>("runs"), `${changeCount}`, POLL_MS);
  const [openName, setOpenName] = useStored("run", "");
  const [overlaid, setOverlaid] = useStored<string[]>("overlaid", []);
  const [isCreating, setCreating] = useState(false);
  const runs = (value ?? []).map((run, hue) => ({ ...run, hue }));
  const openRun = runs.find(({ name }) => name === openName) ?? runs[0];
  const overlaidRuns = runs.filter((run) => run !== openRun && overlaid.includes(run.name));
  const refresh = (): void => setChangeCount((count) => count + 1);
  const toggleOverlay = (name: string): void =>
    setOverlaid(overlaid.includes(name) ? overlaid.filter((other) => other !== name) : [...overlaid, name]);

  function handleStarted(name: string): void {
    setOpenName(name);
    setCreating(false);
    refresh();
  }

  return (
    <div class="view runs">
      <aside aria-label="Runs">
        <div class="heading">
          <h3>Runs</h3>
          <button type="button" onClick={() => setCreating(true)}>
            New run
          </button>
        </div>
        <ul class="list">
          {runs.map(({ name, state, hue }) => (
            <li key={name}>
              <input
                type="checkbox"
                aria-label={`Overlay ${name}`}
                style={{ accentColor: getColour(hue) }}
                checked={name === openRun.name || overlaid.includes(name)}
                onClick={(event) => (name === openRun.name ? event.preventDefault() : toggleOverlay(name))}
              />
              <button type="button" class="item" aria-current={name === openRun.name} onClick={() => setOpenName(name)}>
                <span>{name}</span>
                <small>{STATE_LABELS[state]}</small>
              </button>
            </li>
          ))}
        </ul>
        {runs.length > 1 && <p class="hint">Tick runs to lay them over the open one.</p>}
      </aside>
      <main>
        <ErrorAlert>{error}</ErrorAlert>
        {!value && !error && <BusyIndicator>Reading the runs directory…</BusyIndicator>}
        {openRun && <RunPage key={openRun.name} runs={[openRun, ...overlaidRuns]} onChanged={refresh} />}
        {value && !openRun && (
          <EmptyState title="No runs yet">
            <p>
              The quickstart recipe trains a small model in minutes. Runs that you start in a terminal appear here too.
            </p>
            <button type="button" class="primary" onClick={() => setCreating(true)}>
              Start a recipe
            </button>
          </EmptyState>
        )}
      </main>
      {isCreating && <NewRun onStarted={handleStarted} onClose={() => setCreating(false)} />}
    </div>
  );
}
