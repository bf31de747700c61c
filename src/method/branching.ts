// Diverse Planning Branching: fork the plan at each aspect and keep the most diverse forks.
import { findMax, range } from "../util/numbers.ts";
import type { Aspect } from "./aspects.ts";
import type { Plan } from "./prompt.ts";

/** One candidate text for an aspect, without its tags and label. */
export interface Candidate {
  text: string;
  /** Token ids, or words where the model's ids are not known. */
  units: readonly (number | string)[];
  /** The mean over its tokens. Absent if the model returns no log-probabilities. */
  logprob?: number;
}

export interface Proposal<State> extends Candidate {
  /** It reached its closing tag. */
  closed: boolean;
  /** The parent's plan with this aspect added. It is read only if the candidate is kept. */
  state: State;
}

/** Writes plans with some model. `State` is a partial plan in whatever form that model continues from. */
export interface Planner<State> {
  /** The empty plan. */
  start: State;
  /** `[parent][count]` */
  propose(parents: readonly State[], aspect: Aspect, count: number): Promise<Proposal<State>[][]>;
  /** Adds an aspect with a given text. */
  pin(parent: State, aspect: Aspect, text: string): State;
  /** Tokenizes an aspect's text as `Candidate.units`. */
  unitsOf(text: string): Candidate["units"];
}

/** How much each candidate adds to `others`; the highest is kept. `first` marks the first sampled aspect. */
export type Selector = (
  candidates: readonly Candidate[],
  others: readonly Candidate[],
  context: { first: boolean },
) => number[] | Promise<number[]>;

export interface Branching {
  aspects: readonly Aspect[];
  /** G, the number of plans. */
  groupSize: number;
  /** K, the candidates for the first aspect. */
  branchFactor: number;
  /** Candidates for each later aspect of each plan. Default: K / G, rounded up. */
  perParent?: number;
  selector: Selector;
  /** Aspects that every plan shares. */
  pinned?: Plan;
  /** Plans that the new ones should also differ from. */
  avoid?: readonly Plan[];
  onRound?: (round: Round) => void;
}

/** The record of one aspect. */
export interface Round {
  aspect: string;
  pinned?: true;
  candidates: {
    /** An index into the previous round's `kept`. */
    parent: number;
    text: string;
    valid: boolean;
    /** Absent if the selector never scored it. */
    score?: number;
  }[];
  /** For each plan, the index of its selected candidate. */
  kept: number[];
}

type ScoredProposal<State> = Omit<Proposal<State>, "state"> &
  Round["candidates"][number] & { proposal: Proposal<State> };

export async function branch<State>(
  planner: Planner<State>,
  branching: Branching,
): Promise<{ plans: State[]; rounds: Round[] }> {
  const { aspects, groupSize, branchFactor, selector, pinned = {}, avoid = [], onRound } = branching;
  const perParent = branching.perParent ?? Math.ceil(branchFactor / groupSize);
  const rounds: Round[] = [];
  let plans = [planner.start];
  let first = true;

  for (const aspect of aspects) {
    const { tag } = aspect;
    if (Object.hasOwn(pinned, tag)) {
      plans = plans.map((plan) => planner.pin(plan, aspect, pinned[tag]));
      const candidates = plans.map((_, parent) => ({ parent, text: pinned[tag], valid: true }));
      rounds.push({ aspect: tag, pinned: true, candidates, kept: range(plans.length) });
    } else {
      const proposals = await planner.propose(plans, aspect, first ? Math.max(branchFactor, groupSize) : perParent);
      const entries = proposals.flatMap((children, parent) =>
        children.map((child): ScoredProposal<State> => {
          const { text, units, logprob, closed } = child;
          return { text, units, logprob, closed, proposal: child, parent, valid: isValidCandidate(child) };
        }),
      );
      const avoidedCandidates = avoid
        .flatMap((plan) => plan[tag] ?? [])
        .map((text) => ({ text, units: planner.unitsOf(text) }));
      const kept = first
        ? await selectMostDiverse(entries, groupSize, avoidedCandidates, selector)
        : await selectOnePerParent(entries, plans.length, avoidedCandidates, selector);
      plans = kept.map(({ proposal: child }) => child.state);
      const candidates = entries.map(({ parent, text, valid, score }) => ({ parent, text, valid, score }));
      rounds.push({ aspect: tag, candidates, kept: kept.map((entry) => entries.indexOf(entry)) });
      first = false;
    }
    onRound?.(rounds[rounds.length - 1]);
  }
  // With every aspect pinned, the drafts share one plan.
  return { plans: first ? range(groupSize).map(() => plans[0]) : plans, rounds };
}

export function isValidCandidate({ text, units, closed }: Candidate & { closed: boolean }): boolean {
  const counts = new Map<number | string, number>();
  for (const unit of units) counts.set(unit, (counts.get(unit) ?? 0) + 1);
  const characterCount = [...text].length;
  const newlineCount = text.split("\n").length - 1;
  return (
    closed &&
    characterCount >= 10 &&
    newlineCount <= 0.2 * characterCount &&
    findMax(counts.values()) <= 0.3 * units.length
  );
}

/** Greedy: each selection is the candidate that adds most to the earlier selections. */
async function selectMostDiverse<State>(
  entries: ScoredProposal<State>[],
  count: number,
  avoidedCandidates: Candidate[],
  selector: Selector,
): Promise<ScoredProposal<State>[]> {
  const kept: ScoredProposal<State>[] = [];
  while (kept.length < count) {
    const remaining = entries.filter((entry) => !kept.includes(entry));
    kept.push(await selectBest(remaining, [...avoidedCandidates, ...kept], selector, true));
  }
  return kept;
}

/** Each parent keeps the child that adds most to the other parents' children. */
async function selectOnePerParent<State>(
  entries: ScoredProposal<State>[],
  parentCount: number,
  avoidedCandidates: Candidate[],
  selector: Selector,
): Promise<ScoredProposal<State>[]> {
  const kept: ScoredProposal<State>[] = [];
  for (let parent = 0; parent < parentCount; parent++) {
    const children = entries.filter((entry) => entry.parent === parent);
    const others = entries.filter((entry) => entry.parent !== parent && entry.valid);
    kept.push(await selectBest(children, [...avoidedCandidates, ...others], selector, false));
  }
  return kept;
}

/** The best valid entry, or the best of all if none is valid. A tie goes to the earliest. */
async function selectBest<State>(
  entries: ScoredProposal<State>[],
  others: Candidate[],
  selector: Selector,
  first: boolean,
): Promise<ScoredProposal<State>> {
  const eligible = entries.some(({ valid }) => valid) ? entries.filter(({ valid }) => valid) : entries;
  const scores = await selector(eligible, others, { first });
  if (scores?.length !== eligible.length || !scores.every(Number.isFinite)) {
    throw new Error("A selector must return one finite number for each candidate");
  }
  for (const [i, entry] of eligible.entries()) entry.score = scores[i];
  return eligible[scores.indexOf(findMax(scores))];
}
