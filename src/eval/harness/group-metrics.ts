// The model-based diversity metrics of one prompt's answers.
import type { Prompt } from "../../method/prompt.ts";
import type { TextEmbedder } from "../../scoring/embedders/embedder.ts";
import type { Equivalence } from "../../scoring/types.ts";
import { dot, mean, range, sum } from "../../util/numbers.ts";

/** Emb: the mean cosine distance over all pairs, times 100. */
export async function computeEmbeddingDiversity(
  embedder: TextEmbedder,
  answers: readonly string[],
  signal?: AbortSignal,
  cacheScope?: object,
): Promise<number> {
  const vectors = await embedder.embed(answers, signal, cacheScope);
  // |Σv|² includes each pair's cosine twice, and each vector's squared norm once.
  const vectorSum = range(vectors[0].length).map((i) => sum(vectors.map((vector) => vector[i])));
  const meanSquaredNorm = mean(vectors.map((vector) => dot(vector, vector)));
  return Math.max(0, 100 * (1 - (dot(vectorSum, vectorSum) / vectors.length - meanSquaredNorm) / (vectors.length - 1)));
}

/** Each answer's class index. As in NoveltyBench, the first unassigned answer and its equivalents form a class. */
export async function partitionAnswers(
  equivalence: Pick<Equivalence, "areEquivalent">,
  { prompt, answers }: { prompt: Prompt; answers: readonly string[] },
  signal?: AbortSignal,
): Promise<number[]> {
  const classes = answers.map(() => 0);
  let unassigned = range(answers.length);
  for (let label = 0; unassigned.length > 0; label++) {
    const [representative, ...candidates] = unassigned;
    const pairs = candidates.map((i) => [answers[representative], answers[i]] as const);
    const same = pairs.length > 0 ? await equivalence.areEquivalent(prompt, pairs, signal) : [];
    for (const i of unassigned) classes[i] = label;
    unassigned = candidates.filter((_, i) => !same[i]);
  }
  return classes;
}
