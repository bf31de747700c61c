// A small model that copies its plan's first words usually copies the rest, so each draft's first tokens are checked.

import type { Completion, TextModel, TextRequest } from "../clients/text-model.ts";
import type { Plan } from "../method/prompt.ts";
import { detectLanguage, listNgrams, tokenizeWords } from "../method/text.ts";
import { range } from "../util/numbers.ts";
import { deriveSeed } from "../util/random.ts";
import { sampleUntilAccepted } from "./resample.ts";
import type { WriteTask } from "./strategy.ts";

const START_TOKEN_COUNT = 16;
/** The n-gram length that counts as copying, in English words or Chinese characters. */
const NGRAM_LENGTHS = { en: 4, zh: 8 };

/** The number of n-grams in `text` that occur in `plan` but not in `instruction`. */
function countCopiedNgrams(text: string, plan: Plan, instruction: string): number {
  const getNgrams = (text: string): string[] =>
    listNgrams(tokenizeWords(text), [NGRAM_LENGTHS[detectLanguage(instruction)]]);
  const planNgrams = new Set(getNgrams(Object.values(plan).join(" ")));
  for (const ngram of getNgrams(instruction)) planNgrams.delete(ngram);
  return getNgrams(text).filter((ngram) => planNgrams.has(ngram)).length;
}

/** For each request, continues the first sampled start that does not copy its plan, else the one that copies least. */
export async function resampleIfPlanCopied(
  model: TextModel,
  requests: readonly TextRequest[],
  plans: readonly Plan[],
  { prompt, maxTokens, signal }: WriteTask,
): Promise<Completion[][]> {
  const starts = await sampleUntilAccepted(requests.length, async (indices, attempt) => {
    const startRequests = indices.map((i) => ({
      ...requests[i],
      seeds: [deriveSeed(...requests[i].seeds, attempt)],
      maxTokens: Math.min(START_TOKEN_COUNT, maxTokens),
      onText: undefined,
    }));
    const completions = await model(startRequests, signal);
    return completions.map(([value], position) => ({
      value,
      penalty: countCopiedNgrams(value.text, plans[indices[position]], prompt.instruction),
    }));
  });

  const unfinishedIndices = range(requests.length).filter(
    (i) => starts[i].stop === "length" && maxTokens > START_TOKEN_COUNT,
  );
  const continuationRequests = unfinishedIndices.map((i): TextRequest => {
    const { prefill, onText } = requests[i];
    return {
      ...requests[i],
      prefill: [...prefill, starts[i].text],
      maxTokens: maxTokens - START_TOKEN_COUNT,
      onText: onText && ((completionIndex, text) => onText(completionIndex, starts[i].text + text)),
    };
  });
  const completions = continuationRequests.length > 0 ? await model(continuationRequests, signal) : [];
  return starts.map((start, i) => {
    const continuation = completions[unfinishedIndices.indexOf(i)]?.[0];
    return [continuation ? { ...continuation, text: start.text + continuation.text } : start];
  });
}
