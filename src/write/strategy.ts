// The interface between the writer and each kind of model.

import type { SamplingSettings } from "../clients/types.ts";
import type { Prices, TokenCounts } from "../clients/usage.ts";
import type { Aspect } from "../method/aspects.ts";
import { type Branching, branch, type Candidate, type Planner, type Round } from "../method/branching.ts";
import type { Draft, ResponseSections } from "../method/format.ts";
import type { Plan, Prompt } from "../method/prompt.ts";
import { tokenizeWords } from "../method/text.ts";

/** A request for one prompt's drafts, with all defaults resolved. */
export interface WriteTask {
  prompt: Prompt;
  n: number;
  seed: number;
  sampling: SamplingSettings;
  maxTokens: number;
  /** Absent for plain sampling. */
  planning?: PlanningSettings;
  aspects: readonly Aspect[];
  signal: AbortSignal;
  /** Called with each partial draft. Returning STOP_DECODING ends that draft. */
  onDraft?(index: number, parts: ResponseSections): unknown;
  /** Called with the token counts of each request to the model. */
  onCount(tokens: TokenCounts): void;
}

export interface PlanningSettings extends Branching {
  planSampling: SamplingSettings;
  aspectTokens: number;
}

export interface GeneratedDrafts {
  drafts: Draft[];
  rounds: Round[];
}

export interface WriterStrategy {
  /** Whether the model generates plans in the tagged format without instructions. */
  trained: boolean;
  /** The aspects that the model was trained on, if its files record them. */
  aspects?: readonly Aspect[];
  prices?: Prices;
  write(task: WriteTask): Promise<GeneratedDrafts>;
}

type Suggestion = Pick<Candidate, "text"> & { closed: boolean };

/** Branches plans through a text interface: the state is the plan so far, and candidates are compared by words. */
export function branchTextPlans(
  branching: Branching,
  suggest: (plans: readonly Plan[], aspect: Aspect, count: number) => Promise<Suggestion[][]>,
): Promise<{ plans: Plan[]; rounds: Round[] }> {
  const pin = (plan: Plan, { tag }: Aspect, text: string): Plan => ({ ...plan, [tag]: text });
  const planner: Planner<Plan> = {
    start: {},
    pin,
    unitsOf: tokenizeWords,
    async propose(plans, aspect, count) {
      const suggestions = await suggest(plans, aspect, count);
      return suggestions.map((parentSuggestions, parent) =>
        parentSuggestions.map(({ text, closed }) => ({
          text,
          closed,
          units: tokenizeWords(text),
          state: pin(plans[parent], aspect, text),
        })),
      );
    },
  };
  return branch(planner, branching);
}

/** Creates a draft from a `reply` that contains only the answer. */
export function createDraft(plan: Plan, reply: string, cut: boolean): Draft {
  const answer = reply.trim();
  return { plan, reasoning: "", answer, ...(!answer && { problem: "no answer" }), cut };
}
