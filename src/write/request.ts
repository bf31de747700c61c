// Handles one request to an open model: resolves its defaults, generates the drafts and ranks them.

import { randomInt } from "node:crypto";
import type { z } from "zod";
import type { Usage } from "../clients/types.ts";
import { UsageTracker } from "../clients/usage.ts";
import { extractAnswer } from "../method/answers.ts";
import { type Aspect, DEFAULT_ASPECTS } from "../method/aspects.ts";
import type { Round, Selector } from "../method/branching.ts";
import type { Draft, ResponseSections } from "../method/format.ts";
import type { Prompt } from "../method/prompt.ts";
import { createEmbeddingSelector, ngramSelector, noSelector } from "../method/selectors.ts";
import { detectLanguage } from "../method/text.ts";
import type { ModelRegistry } from "../registry/model-registry.ts";
import { createFunctionScorer, openScorer } from "../registry/scorers.ts";
import type { Scorer } from "../scoring/types.ts";
import { SettingError } from "../util/errors.ts";
import type { JobOptions } from "../util/progress.ts";
import { validate } from "../util/validation.ts";
import { writeWithoutLoops } from "./loops.ts";
import type { NamedStrategy } from "./open-strategy.ts";
import { isDefaultAspect } from "./prompts.ts";
import { promptSchema, requestSchema, toScorerSettings, type WriteSettings } from "./settings.ts";
import type { PlanningSettings } from "./strategy.ts";

export interface WriteRequest extends z.input<typeof requestSchema>, JobOptions {
  prompt: string | Prompt;
  /** Called after each aspect's selection, with the kept and rejected candidates. */
  onRound?: (round: Round) => void;
  /** Called with each draft's cumulative text while it is decoded, and once more when all drafts are finished. */
  onDraft?: (draft: ResponseSections & { index: number }) => void;
}

export interface WrittenDraft extends Draft {
  /** The index before ranking, which is also its plan's index in the last round's `kept`. */
  index: number;
  /** Present if the drafts were ranked and this one could be scored. */
  score?: number;
}

export interface WriteResult {
  model: string;
  /** The seed that reproduces these drafts. */
  seed: number;
  aspects: readonly Aspect[];
  drafts: WrittenDraft[];
  /** One for each aspect; none for plain sampling. */
  rounds: Round[];
  usage: Usage;
}

/** Needs no model, so that an invalid request is reported before one is loaded. */
export function validateRequest(request: WriteRequest): { prompt: Prompt; settings: WriteSettings } {
  const { prompt, signal, onProgress, onRound, onDraft, ...rest } = request;
  const settings = validate(rest, requestSchema, "write");
  const { mode, pinned, unlike, n, branchFactor = n } = settings;
  if (mode === "plain" && Object.keys(pinned).length + unlike.length > 0) {
    throw new SettingError("write: mode plain has no plan, so it accepts neither pinned nor unlike");
  }
  if (branchFactor < n)
    throw new SettingError(`write: branchFactor must be at least n (${n}); received ${branchFactor}`);
  const planlessIndex = unlike.findIndex(({ plan }) => Object.keys(plan).length === 0);
  if (planlessIndex >= 0) {
    throw new SettingError(`write: unlike[${planlessIndex}] has an empty plan, but drafts are compared by their plans`);
  }
  const promptInput = typeof prompt === "string" ? { instruction: prompt } : prompt;
  return { prompt: validate(promptInput, promptSchema, "The prompt"), settings };
}

export async function runRequest(
  strategy: NamedStrategy,
  registry: ModelRegistry,
  request: WriteRequest,
  signal: AbortSignal,
): Promise<WriteResult> {
  signal.throwIfAborted();
  const { prompt, settings } = validateRequest(request);
  const { n, temperature, topP, maxTokens, seed = randomInt(2 ** 31) } = settings;
  const aspects = resolveAspects(strategy, settings);
  const { rank } = settings;
  const scorer =
    typeof rank === "function"
      ? createFunctionScorer("rank", rank)
      : rank && (await openScorer(registry, toScorerSettings(rank), strategy.base));

  const total = settings.mode === "plain" ? 1 : aspects.length + 1;
  let done = 0;
  const reportProgress = (): void =>
    request.onProgress?.({ type: "progress", task: "Writing", done: done++, total, unit: "steps" });
  const planning: PlanningSettings = {
    aspects,
    groupSize: n,
    branchFactor: settings.branchFactor ?? (settings.selector === "none" ? n : 4 * n),
    perParent: settings.perParent,
    selector: await openSelector(settings, registry, signal),
    pinned: settings.pinned,
    avoid: settings.unlike.map(({ plan }) => plan),
    aspectTokens: settings.aspectTokens ?? getDefaultAspectTokens(strategy, prompt, aspects),
    // Selection favours unusual candidates, so minP removes the incoherent tail of the distribution.
    planSampling: { temperature: settings.planTemperature, ...(strategy.kind !== "chat" && { minP: 0.02 }) },
    onRound(round) {
      request.onRound?.(round);
      reportProgress();
    },
  };

  const usageTracker = new UsageTracker(strategy.prices);
  const onDraft = (index: number, { plan, reasoning, answer }: ResponseSections): void =>
    request.onDraft?.({ index, plan, reasoning, answer });
  reportProgress();
  const generated = await writeWithoutLoops(strategy, {
    prompt,
    n,
    seed,
    sampling: { temperature, topP },
    maxTokens,
    aspects,
    planning: settings.mode === "plain" ? undefined : planning,
    signal,
    onDraft: request.onDraft && onDraft,
    onCount: (tokens) => usageTracker.recordCall(tokens),
  });
  reportProgress();

  const drafts = generated.drafts.map((draft, index): WrittenDraft => ({ ...draft, index }));
  for (const draft of drafts) onDraft(draft.index, draft);
  const rankedDrafts = scorer ? await rankDrafts(drafts, prompt, scorer, signal) : drafts;
  return {
    model: strategy.name,
    seed,
    aspects,
    drafts: rankedDrafts,
    rounds: generated.rounds,
    usage: usageTracker.getUsage(),
  };
}

function resolveAspects(strategy: NamedStrategy, settings: WriteSettings): readonly Aspect[] {
  const formatTags = (aspects: readonly Aspect[]): string => aspects.map(({ tag }) => tag).join(", ");
  const aspects = strategy.aspects ?? settings.aspects ?? DEFAULT_ASPECTS;
  const tags = formatTags(aspects);
  if (settings.aspects && formatTags(settings.aspects) !== tags) {
    throw new SettingError(
      `${strategy.name} was trained on the aspects ${tags}; received ${formatTags(settings.aspects)}`,
    );
  }
  const unknownTag = Object.keys(settings.pinned).find((key) => !aspects.some(({ tag }) => tag === key));
  if (unknownTag !== undefined) throw new SettingError(`Cannot pin "${unknownTag}": the aspects are ${tags}`);
  return aspects;
}

/** The selector favours long candidates, so a few-shot model is limited to about the length of the examples. */
function getDefaultAspectTokens({ trained, kind }: NamedStrategy, prompt: Prompt, aspects: readonly Aspect[]): number {
  if (trained) return 192;
  const matchesExamples =
    kind !== "chat" && aspects.every(isDefaultAspect) && detectLanguage(prompt.instruction) === "en";
  return matchesExamples ? 24 : 64;
}

async function openSelector(settings: WriteSettings, registry: ModelRegistry, signal: AbortSignal): Promise<Selector> {
  const { selector, mode } = settings;
  if (selector === "none" || mode === "plain") return noSelector;
  if (selector !== "embedding") return selector === "ngram" ? ngramSelector : selector;
  const embedder = (await registry.openEmbedder(settings.embedder)).withMode({ rejectUnreadable: "all" });
  return createEmbeddingSelector((texts) => embedder.embed(texts, signal));
}

/** Sorts by descending score. Malformed drafts, and those that could not be scored, come last. */
async function rankDrafts(
  drafts: WrittenDraft[],
  prompt: Prompt,
  scorer: Scorer,
  signal: AbortSignal,
): Promise<WrittenDraft[]> {
  const validDrafts = drafts.filter(({ problem }) => !problem);
  const items = validDrafts.map(({ answer }) => ({ prompt, answer: extractAnswer(answer) }));
  const scores = await scorer.score(items, signal);
  for (const [i, draft] of validDrafts.entries()) draft.score = scores[i];
  const getSortKey = ({ score }: WrittenDraft): number => score ?? -Number.MAX_VALUE;
  return drafts.toSorted((a, b) => getSortKey(b) - getSortKey(a));
}
