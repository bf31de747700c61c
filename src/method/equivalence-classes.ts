import { range } from "../util/numbers.ts";
import type { Group } from "./group.ts";
import type { Prompt } from "./prompt.ts";

/** Whether the two answers of each pair say the same thing. */
export type EquivalenceFunction = (prompt: Prompt, pairs: [string, string][]) => Promise<boolean[]>;

/** How many samples are in each sample's class, after testing all pairs and merging transitively. */
export async function computeClassSizes(
  { prompt, samples }: Group,
  areEquivalent: EquivalenceFunction,
): Promise<number[]> {
  const pairs = range(samples.length).flatMap((j) => range(j).map((i) => [i, j]));
  const equivalences = await areEquivalent(
    prompt,
    pairs.map(([i, j]) => [samples[i].answer, samples[j].answer]),
  );
  let classIds = range(samples.length);
  for (const [i, j] of pairs.filter((_, pair) => equivalences[pair])) {
    const mergedLabel = classIds[j];
    classIds = classIds.map((label) => (label === mergedLabel ? classIds[i] : label));
  }
  return classIds.map((label) => classIds.filter((other) => other === label).length);
}
