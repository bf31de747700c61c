// The messages between the studio's server and its page. The page stores some in localStorage: keep their keys.

import type { Aspect } from "../method/aspects.ts";
import type { Round } from "../method/branching.ts";
import type { Draft } from "../method/format.ts";
import type { Plan } from "../method/prompt.ts";
import type { Span } from "../pipeline/compare/report/repeats.ts";
import type { LoggedSample } from "../run/rollout-log.ts";
import type { ProgressEvent } from "../util/progress.ts";

export type { Aspect, Plan, ProgressEvent, Round, Span };

export interface ModelChoice {
  id: string;
  label: string;
}

export interface WriteRequestBody {
  model: string;
  prompt: string;
  n: number;
  temperature: number;
  maxTokens: number;
  pinned: Plan;
  unlike: Plan[];
  /** Also sample `n` drafts without branching. */
  compare: boolean;
}

export type SamplingMode = "branch" | "plain";

export interface DraftView
  extends Draft,
    Pick<LoggedSample, "score" | "quality" | "diversity" | "reward" | "advantage" | "junk"> {
  /** Phrases that also occur in another draft of the group. */
  repeats?: Span[];
}

export interface DraftSet {
  drafts: DraftView[];
  /** Absent until all drafts are finished, and if fewer than two are well formed. */
  measures?: { ead: number; distinct: number; words: number };
  tokens?: number;
}

/** One NDJSON line of the response to a `WriteRequestBody`. */
export type WriteEvent =
  | ProgressEvent
  | { type: "aspects"; aspects: readonly Aspect[] }
  | { type: "round"; round: Round }
  | { type: "drafts"; mode: SamplingMode; set: DraftSet }
  | { type: "error"; message: string }
  | { type: "done" };

export type RunState = "running" | "stopping" | "elsewhere" | "stopped" | "failed" | "finished" | "results";
export type StageName = "sft" | "rl";

export interface RunSummary {
  name: string;
  state: RunState;
  /** The model and the method. */
  description?: string;
  /** Changes whenever the run's metrics or evaluation results change. */
  revision: string;
  progress?: Extract<ProgressEvent, { type: "progress" }>;
  notes: string[];
  error?: string;
}

/** A column for each metric, `step` included; null where a step lacks it. */
export type Curves = Record<string, (number | null)[]>;

export interface ResultTable {
  title: string;
  /** Keyed by column heading. */
  cells: Record<string, { value: string; interval: string }>;
  notes: string[];
}

export interface RunDetail {
  curves: Record<StageName, Curves>;
  tables: ResultTable[];
}

export interface StepGroup extends DraftSet {
  prompt: string;
  rounds: Round[];
}

export interface StepDetail {
  aspects: readonly Aspect[];
  groups: StepGroup[];
}

export interface RecipeChoices {
  /** Shipped recipes and configs in the runs directory. */
  recipes: string[];
  /** Shipped partial configs that are applied on top of a recipe. */
  variants: string[];
  methods: readonly string[];
}
