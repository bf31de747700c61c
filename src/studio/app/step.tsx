// One RL step: each group's tree, its drafts and the parts of their rewards.
import type { VNode } from "preact";
import { useState } from "preact/hooks";
import type { DraftView, StepDetail } from "../protocol.ts";
import { fetchJson, getRunPath, useFetch } from "./api.ts";
import { BusyIndicator, detectLanguage, ErrorAlert, Field, formatFixed, NumberInput } from "./components.tsx";
import { Drafts, Metric } from "./drafts.tsx";
import { Tree } from "./tree.tsx";

interface StepProps {
  run: string;
  /** If absent, the view follows the latest step. */
  selectedStep?: number;
  lastStep: number;
  onSelect(step?: number): void;
}

export function Step({ run, selectedStep, lastStep, onSelect }: StepProps): VNode {
  const step = Math.min(selectedStep ?? lastStep, lastStep);
  const { value, error } = useFetch(() => fetchJson<StepDetail>(`${getRunPath(run)}/steps/${step}`), `${run}/${step}`);
  const [index, setIndex] = useState(0);
  const group = value?.groups[index] ?? value?.groups[0];
  return (
    <section class="step" aria-label="Step">
      <div class="controls">
        <h2>Step {step}</h2>
        <Field label={`Step, of ${lastStep}`}>
          <NumberInput min={1} max={lastStep} value={step} onChange={onSelect} />
        </Field>
        <Field label="Group">
          <select value={index} onChange={(event) => setIndex(Number(event.currentTarget.value))}>
            {value?.groups.map(({ prompt }, i) => (
              <option key={i} value={i}>{`${i + 1}. ${prompt.slice(0, 60)}`}</option>
            ))}
          </select>
        </Field>
        <button type="button" disabled={selectedStep === undefined} onClick={() => onSelect()}>
          Follow the latest
        </button>
      </div>
      <ErrorAlert>{error}</ErrorAlert>
      {!value && !error && <BusyIndicator>Reading the step…</BusyIndicator>}
      {value && !group && !error && <p class="hint">The run's directory holds no groups for this step.</p>}
      {value && group && !error && (
        <>
          <blockquote class="prose" lang={detectLanguage(group.prompt)}>
            {group.prompt}
          </blockquote>
          {group.rounds.length > 0 && <Tree aspects={value.aspects} rounds={group.rounds} />}
          <Drafts title="Drafts" set={group} isBranched={group.rounds.length > 0} renderFooter={renderRewardMetrics} />
        </>
      )}
    </section>
  );
}

function renderRewardMetrics({ score, quality, diversity, reward, advantage, junk }: DraftView): VNode {
  return (
    <>
      {junk && <p class="flaw">No diversity reward: {junk}</p>}
      <dl class="figures reward">
        <Metric name="Score" about="The scorer's own number" value={formatFixed(score)} />
        <Metric name="Quality" about="q, the calibrated score" value={formatFixed(quality)} />
        <Metric name="Diversity" about="d, what it adds to its group" value={formatFixed(diversity)} />
        <Metric name="Reward" about="r, from q and d" value={formatFixed(reward)} />
        <Metric name="Advantage" about="Its reward against its group's" value={formatFixed(advantage)} />
      </dl>
    </>
  );
}
