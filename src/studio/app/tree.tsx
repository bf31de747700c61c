// The plan tree: a row for each aspect and a column for each plan, which ends in the draft of the same number.
import type { VNode } from "preact";
import type { Aspect, Plan, Round } from "../protocol.ts";
import { detectLanguage, formatFixed, Switch } from "./components.tsx";
import { useStored } from "./storage.ts";

export interface PlanNode {
  tag: string;
  text: string;
  /** The aspects of the node's ancestors. */
  ancestors: Plan;
}

interface TreeProps {
  aspects: readonly Aspect[];
  rounds: readonly Round[];
  /** The next aspect is being sampled. */
  isSampling?: boolean;
  onPick?(node: PlanNode): void;
}

const INVALID_HINT =
  "Invalid: unfinished, very short or repetitive. It is kept only if all the others are invalid too.";

export function getAspectName(aspects: readonly Aspect[], tag: string): string {
  return aspects.find((aspect) => aspect.tag === tag)?.label.replace(/[:：]\s*$/, "") || tag;
}

/** The plan that leads to kept candidate `parent` of the last of `rounds`. */
function buildPlan(rounds: readonly Round[], parent: number): Plan {
  const round = rounds.at(-1);
  if (!round) return {};
  const candidate = round.candidates[round.kept[parent]];
  return { ...buildPlan(rounds.slice(0, -1), candidate.parent), [round.aspect]: candidate.text };
}

export function Tree({ aspects, rounds, isSampling, onPick }: TreeProps): VNode {
  const [showsRejected, setShowsRejected] = useStored("rejected", false);
  const nextAspect = isSampling ? aspects[rounds.length] : undefined;

  function renderCandidate(depth: number, index: number): VNode {
    const { aspect: tag, candidates, kept, pinned } = rounds[depth];
    const { text, score, valid, parent } = candidates[index];
    const isKept = kept.includes(index);
    const scoreLabel = pinned ? "pinned" : valid ? formatFixed(score, Number.isInteger(score) ? 0 : 2) : "invalid";
    const content = (
      <>
        <span class="score">{scoreLabel}</span>
        <span class={isKept || showsRejected ? "text" : "unseen"} lang={detectLanguage(text)}>
          {text || "(empty)"}
        </span>
      </>
    );
    const attributes = {
      class: `node ${isKept ? "kept" : "rejected"}${pinned ? " pinned" : ""}`,
      title: [!isKept && text, !valid && INVALID_HINT].filter(Boolean).join("\n") || undefined,
    };
    const handlePick = (): void => onPick?.({ tag, text, ancestors: buildPlan(rounds.slice(0, depth), parent) });
    return onPick ? (
      <button key={index} type="button" {...attributes} onClick={handlePick}>
        {content}
      </button>
    ) : (
      <div key={index} {...attributes}>
        {content}
      </div>
    );
  }

  function renderRejected(depth: number, parent: number): VNode | undefined {
    const { candidates, kept } = rounds[depth];
    const indices = [...candidates.keys()].filter((i) => candidates[i].parent === parent && !kept.includes(i));
    if (indices.length === 0) return undefined;
    return (
      <div class="rejects">
        <span class="unseen">Rejected:</span>
        {indices.map((i) => renderCandidate(depth, i))}
      </div>
    );
  }

  return (
    <section aria-label="Plan tree">
      <div class="heading">
        <h3>Plans</h3>
        <span class="hint">
          Scores show what a candidate adds; dashed ones were rejected.
          {onPick && " Choose any to edit it, pin it or branch from it."}
        </span>
        <Switch on={showsRejected} onChange={setShowsRejected}>
          Read rejected candidates
        </Switch>
      </div>
      <div class={showsRejected ? "tree unfolded" : "tree"}>
        {rounds.map(({ aspect, kept }, depth) => {
          const isFork = kept.length > (rounds[depth - 1]?.kept.length ?? 1);
          return (
            <div key={aspect} class={isFork ? "round forks" : "round"} style={{ "--lanes": kept.length }}>
              <h4>{getAspectName(aspects, aspect)}</h4>
              {isFork && <div class="trunk">{renderRejected(depth, 0)}</div>}
              <div class="lanes">
                {kept.map((index, column) => (
                  <div key={index} class={`lane hue-${kept.length > 1 ? column % 8 : "none"}`}>
                    {isFork && <span class="badge">{column + 1}</span>}
                    {renderCandidate(depth, index)}
                    {!isFork && renderRejected(depth, column)}
                  </div>
                ))}
              </div>
            </div>
          );
        })}
        {nextAspect && (
          <div class="round">
            <h4>{getAspectName(aspects, nextAspect.tag)}</h4>
            <div class="lanes pending" />
          </div>
        )}
      </div>
    </section>
  );
}
