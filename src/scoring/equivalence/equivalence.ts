// Tests of whether two answers say the same thing. Closing one closes the model that it was given.

import type { ChatModel } from "../../clients/types.ts";
import type { Prompt } from "../../method/prompt.ts";
import { foldUnicode, hasUnspacedScript } from "../../method/text.ts";
import { mapFailFast } from "../../util/abort.ts";
import { SettingError } from "../../util/errors.ts";
import { dot } from "../../util/numbers.ts";
import type { TextEmbedder } from "../embedders/embedder.ts";
import { askJudge } from "../scorers/judge.ts";
import { parseOverallValue, removeMarkup } from "../scorers/reply-label.ts";
import type { Equivalence } from "../types.ts";

type Pair = readonly [string, string];

/**
 * The same if their cosine is above the threshold, which belongs to one embedder and does not carry over.
 * Calls with the same `prompt` object embed each answer once.
 */
export function createEmbeddingEquivalence(embedder: TextEmbedder, threshold: number): Equivalence {
  if (!(Math.abs(threshold) < 1)) throw new SettingError(`threshold must be between -1 and 1; received ${threshold}`);
  return {
    name: `${embedder.name}, cosine > ${threshold}`,
    async areEquivalent(prompt: Prompt, pairs: readonly Pair[], signal?: AbortSignal): Promise<boolean[]> {
      const texts = [...new Set(pairs.flat())];
      const vectors = await embedder.embed(texts, signal, prompt);
      const index = new Map(texts.map((text, i) => [text, i]));
      const getVector = (text: string): Float32Array => vectors[index.get(text) as number];
      return pairs.map(([a, b]) => dot(getVector(a), getVector(b)) > threshold);
    },
    close: () => embedder.close(),
  };
}

const COMPARE = `Both answers respond to the request. Would someone who has read one gain anything from the other?

They are the same if they make the same main choices (the same pick, plot, joke, argument or advice) and differ in \
wording, length or small details. They are different if a main choice differs. Their quality does not matter.

Give your reason in a sentence or two. Then end with the line "Verdict: same" or "Verdict: different".`;

interface JudgeEquivalenceOptions {
  /** Gives the verdict for a pair that could not be judged. Without it, such a pair is an error. */
  onFailure?: (reason: string) => boolean;
}

export function createJudgeEquivalence(chat: ChatModel, { onFailure }: JudgeEquivalenceOptions = {}): Equivalence {
  async function compare(prompt: Prompt, pair: Pair, signal: AbortSignal): Promise<boolean> {
    // Sorted, so that both orders are one question with one verdict.
    const [first, second] = pair.toSorted();
    if (first === second) return true;
    const texts = { "first-answer": first, "second-answer": second };
    const result = await askJudge(chat, { task: COMPARE, prompt, texts, parse: parseVerdict }, signal);
    if (result.failure === undefined) return result.value;
    if (onFailure) return onFailure(result.failure);
    throw new Error(`${chat.name} could not compare two answers: ${result.failure}`);
  }
  return {
    name: `judge ${chat.name}`,
    areEquivalent: (prompt, pairs, signal) =>
      mapFailFast(pairs, (pair, signal) => compare(prompt, pair, signal), signal),
    close: () => chat.close(),
  };
}

function parseVerdict(reply: string): boolean {
  const parseValue = (text: string): string | undefined => text.match(/^\s*(same|different)\.? *(\n|$)/)?.[1];
  const verdict = parseOverallValue(removeMarkup(reply).toLowerCase(), /verdict:/, parseValue);
  if (verdict === undefined) throw new Error('the reply has no "Verdict: same" or "Verdict: different"');
  return verdict === "same";
}

/** NoveltyBench decides pairs of short answers by their shared words; only the other pairs reach `test`. */
export function withShortAnswerRule(test: Equivalence): Equivalence {
  return {
    name: test.name,
    async areEquivalent(prompt: Prompt, pairs: readonly Pair[], signal?: AbortSignal): Promise<boolean[]> {
      const ruleVerdicts = pairs.map(compareShortAnswers);
      const undecidedPairs = pairs.filter((_, i) => ruleVerdicts[i] === undefined);
      const testVerdicts = undecidedPairs.length > 0 ? await test.areEquivalent(prompt, undecidedPairs, signal) : [];
      let next = 0;
      return ruleVerdicts.map((verdict) => verdict ?? testVerdicts[next++]);
    },
    close: () => test.close(),
  };
}

/** Matches more than five words, without scanning the rest of the text. */
const LONG_ANSWER = /^\s*(?:\S+\s+){5}\S/;

function compareShortAnswers(pair: Pair): boolean | undefined {
  // The benchmark splits at spaces, which would make a short answer of a whole Chinese story.
  if (pair.some((text) => LONG_ANSWER.test(text) || hasUnspacedScript(text))) return undefined;
  const [a, b]: string[][] = pair.map((text) => foldUnicode(text).toLowerCase().match(/\S+/g) ?? []);
  const maxLength = Math.max(a.length, b.length);
  return 2 * new Set(a.filter((word) => b.includes(word))).size >= maxLength;
}
