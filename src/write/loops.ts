// Stops drafts that loop, samples them again and flags those that still loop. It wraps a strategy, so it applies to
// every kind of model and does not affect RL's rollouts.
import { STOP_DECODING } from "../clients/types.ts";
import type { Draft, ResponseSections } from "../method/format.ts";
import { formatTranscript } from "../method/prompt.ts";
import { containsLoop } from "../method/repetition.ts";
import { deriveSeed } from "../util/random.ts";
import { type Attempt, sampleUntilAccepted } from "./resample.ts";
import type { GeneratedDrafts, WriterStrategy, WriteTask } from "./strategy.ts";

const LOOP_PROBLEM = "repetition loop";
/** A growing draft is checked after this many more characters, or this fraction of its length if that is more. */
const CHECK_INTERVAL = { characterCount: 48, fraction: 1 / 16 };
/** A near-greedy resample would enter the same loop. */
const MIN_RESAMPLE_TEMPERATURE = 0.7;

export async function writeWithoutLoops(strategy: WriterStrategy, task: WriteTask): Promise<GeneratedDrafts> {
  const firstAttempt = await writeAndFlagLoops(strategy, task);

  async function resampleDraft(index: number, attempt: number): Promise<Draft> {
    const previous = firstAttempt.drafts[index];
    try {
      return (await writeAndFlagLoops(strategy, createResampleTask(task, previous, index, attempt))).drafts[0];
    } catch {
      // A server that rejects one resample must not discard the finished drafts. Keep the flagged draft.
      task.signal.throwIfAborted();
      return previous;
    }
  }

  const drafts = await sampleUntilAccepted(firstAttempt.drafts.length, async (indices, attempt) => {
    if (attempt === 0)
      return firstAttempt.drafts.map((value) => ({ value, penalty: value.problem === LOOP_PROBLEM ? 1 : 0 }));
    const resampled = await Promise.all(indices.map((index) => resampleDraft(index, attempt)));
    return resampled.map((value): Attempt<Draft> => ({ value, penalty: value.problem ? 1 : 0 }));
  });
  return { ...firstAttempt, drafts };
}

/** A task for one draft with a new seed. Its entire plan is pinned, so it remains the same leaf of the plan tree. */
function createResampleTask(task: WriteTask, { plan }: Draft, index: number, attempt: number): WriteTask {
  const { seed, sampling, planning, onDraft } = task;
  return {
    ...task,
    n: 1,
    seed: deriveSeed(seed, "resample", index, attempt),
    sampling: { ...sampling, temperature: Math.max(sampling.temperature, MIN_RESAMPLE_TEMPERATURE) },
    planning: planning && { ...planning, groupSize: 1, pinned: plan, onRound: undefined },
    onDraft: (_, parts) => onDraft?.(index, parts),
  };
}

async function writeAndFlagLoops(strategy: WriterStrategy, task: WriteTask): Promise<GeneratedDrafts> {
  const { prompt, planning, onDraft } = task;
  const instruction = formatTranscript(prompt);
  // A branched plan is complete before its draft starts.
  const listSampledTexts = ({ plan, reasoning, answer }: ResponseSections): string[] =>
    planning ? [reasoning, answer] : [...Object.values(plan), reasoning, answer];
  function hasLoop(parts: ResponseSections, isTruncated: boolean): boolean {
    const texts = listSampledTexts(parts).filter(Boolean);
    return texts.some((text, i) => containsLoop(text, instruction, isTruncated && i === texts.length - 1));
  }

  const checkedLengths = new Map<number, number>();
  const stoppedIndices = new Set<number>();
  const generated = await strategy.write({
    ...task,
    onDraft(index, parts) {
      onDraft?.(index, parts);
      const { length } = listSampledTexts(parts).join("");
      const interval = Math.max(CHECK_INTERVAL.characterCount, CHECK_INTERVAL.fraction * length);
      // The text shrinks when a request is retried.
      if (Math.abs(length - (checkedLengths.get(index) ?? 0)) < interval) return undefined;
      checkedLengths.set(index, length);
      if (!hasLoop(parts, false)) return undefined;
      stoppedIndices.add(index);
      return STOP_DECODING;
    },
  });
  const drafts = generated.drafts.map((draft, index) =>
    stoppedIndices.has(index) || hasLoop(draft, draft.cut) ? { ...draft, problem: LOOP_PROBLEM } : draft,
  );
  return { ...generated, drafts };
}
