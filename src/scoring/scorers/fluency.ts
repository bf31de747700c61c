// A quality score from a frozen language model alone, for when no reward model is at hand.

import type { Sequence, Trainer } from "../../engine/types.ts";
import { type Prompt, toMessages } from "../../method/prompt.ts";
import { tokenizeWords } from "../../method/text.ts";
import type { Chat } from "../../model/chat/chat.ts";
import type { Tokenizer } from "../../model/tokenizer/tokenizer.ts";
import type { Closable } from "../../util/disposable.ts";
import { clamp, range } from "../../util/numbers.ts";
import type { Answered, Scorer } from "../types.ts";

const BASELINE_PROMPT: Prompt = { instruction: "Write something." };
/** The log-probability credited to a token that only repeats: a language model finds loops and echoes very likely. */
const REPEAT_LOGPROB = -6;
/** Limits a single token's effect on the score. */
const MIN_LOGPROB = -12;
const RELEVANCE_WEIGHT = 1.5;
/** Means are pulled towards a poor score by this many tokens' weight, since a few tokens say little. */
const PRIOR = { tokens: 6, logprob: -6 };

/**
 * The mean, over an answer's tokens, of fluency (its log-probability after the prompt) and relevance (how much the
 * prompt raises that, relative to a generic prompt).
 */
export function createFluencyScorer(
  name: string,
  model: Pick<Trainer, "logprobs"> & Closable & { contextLength: number },
  tokenizer: Tokenizer,
  chat: Chat,
): Scorer {
  function createSequence(prompt: Prompt, answer: readonly number[]): Sequence {
    const promptTokens = chat.prompt(toMessages(prompt));
    return { tokens: [...promptTokens, ...answer], trained: range(answer.length, promptTokens.length) };
  }

  /** Whether each token ends a trigram that has already occurred in the prompt or the answer. */
  function findRepeats({ prompt }: Answered, answer: readonly number[]): boolean[] {
    const getWordKeys = (ids: readonly number[]): string[] =>
      ids.map((id) => tokenizeWords(tokenizer.decode([id])).join("") || `#${id}`);
    const keys = [...getWordKeys(tokenizer.encode(prompt.instruction)), ...getWordKeys(answer)];
    const seen = new Set<string>();
    const repeats = keys.map((_, end) => {
      const trigram = keys.slice(Math.max(0, end - 2), end + 1).join(" ");
      const isRepeat = seen.has(trigram);
      seen.add(trigram);
      return isRepeat;
    });
    return repeats.slice(-answer.length);
  }

  return {
    name: `fluency and relevance under ${name}`,
    close: () => model.close(),
    async score(items, signal) {
      const answers = items.map(({ answer }) => [...tokenizer.encode(answer), chat.endOfTurn]);
      const pairs = items.map(({ prompt }, i) => [
        createSequence(prompt, answers[i]),
        createSequence(BASELINE_PROMPT, answers[i]),
      ]);
      const fitting = pairs.filter((pair) => pair.every(({ tokens }) => tokens.length <= model.contextLength));
      const promptedSequences = fitting.map(([sequence]) => sequence);
      const baselineSequences = fitting.map(([, sequence]) => sequence);
      const promptedLogprobs = await model.logprobs(promptedSequences, { signal });
      const baselineLogprobs = await model.logprobs(baselineSequences, { signal });
      return items.map((item, i) => {
        const pairIndex = fitting.indexOf(pairs[i]);
        if (pairIndex < 0) return undefined;
        let total = PRIOR.tokens * PRIOR.logprob;
        findRepeats(item, answers[i]).forEach((repeats, t) => {
          const fluency = Math.max(promptedLogprobs[pairIndex][t], MIN_LOGPROB);
          const relevance = clamp(promptedLogprobs[pairIndex][t] - baselineLogprobs[pairIndex][t], -4, 4);
          total += repeats ? Math.min(fluency, REPEAT_LOGPROB) : fluency + RELEVANCE_WEIGHT * relevance;
        });
        return total / (answers[i].length + PRIOR.tokens);
      });
    },
  };
}
