import { dot, findMax } from "../util/numbers.ts";
import type { Candidate, Selector } from "./branching.ts";
import { countWhere, findDistinctNgrams } from "./ngrams.ts";
import { NGRAM_SIZES } from "./text.ts";

/** The n-gram ids of one round's candidates. They are cached, since a round scores each candidate many times. */
interface NgramIndex {
  sets: Map<Candidate, Int32Array>;
  size: number;
}
const indexByCandidate = new WeakMap<Candidate, NgramIndex>();

function getNgramIndex(candidates: readonly Candidate[]): NgramIndex {
  const cached = indexByCandidate.get(candidates[0]);
  if (cached && candidates.every((candidate) => cached.sets.has(candidate))) return cached;
  const { sets, size } = findDistinctNgrams(
    candidates.map(({ units }) => units),
    NGRAM_SIZES,
  );
  const index = { sets: new Map(candidates.map((candidate, i) => [candidate, sets[i]])), size };
  for (const candidate of candidates) indexByCandidate.set(candidate, index);
  return index;
}

/** The n-grams that the others lack: their fraction for the first aspect, and their count for later ones. */
export const ngramSelector: Selector = (candidates, others, { first }) => {
  const { sets, size } = getNgramIndex([...candidates, ...others]);
  const getNgrams = (candidate: Candidate): Int32Array => sets.get(candidate) as Int32Array;
  const seen = new Int32Array(size);
  for (const ngrams of others.map(getNgrams)) for (let i = 0; i < ngrams.length; i++) seen[ngrams[i]] = 1;
  return candidates.map(getNgrams).map((ngrams) => {
    const novelCount = countWhere(ngrams, seen, 0);
    return first ? novelCount / Math.max(ngrams.length, 1) : novelCount;
  });
};

/** Cosine distance to the nearest of the others. `embed` gives vectors of length 1. */
export function createEmbeddingSelector(embed: (texts: string[]) => Promise<Float32Array[]>): Selector {
  const vectors = new WeakMap<Candidate, Float32Array>();
  const getVector = (candidate: Candidate): Float32Array => vectors.get(candidate) as Float32Array;
  return async (candidates, others) => {
    const missing = [...candidates, ...others].filter((candidate) => !vectors.has(candidate));
    const embedded = missing.length > 0 ? await embed(missing.map(({ text }) => text)) : [];
    for (const [i, candidate] of missing.entries()) vectors.set(candidate, embedded[i]);
    return candidates.map((candidate) =>
      others.length === 0 ? 1 : 1 - findMax(others.map((other) => dot(getVector(candidate), getVector(other)))),
    );
  };
}

/** Planning without selection: keeps candidates in the order they were sampled. */
export const noSelector: Selector = (candidates) => candidates.map(() => 0);
