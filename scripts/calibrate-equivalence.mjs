// Finds an embedder's cosine threshold on labelled pairs, and cross-validates that choice.
// Usage: node scripts/calibrate-equivalence.mjs PAIRS.jsonl EMBEDDER
// Rows have prompt, generation_0, generation_1 and similar (0 or 1), as NoveltyBench's labels do.
import { readFile } from "node:fs/promises";
import { embed } from "../src/index.ts";
import { withShortAnswerRule } from "../src/scoring/equivalence/equivalence.ts";
import { dot, mean, quantile } from "../src/util/numbers.ts";

const [file, embedder] = process.argv.slice(2);
const rows = (await readFile(file, "utf8")).trim().split("\n").map(JSON.parse);
const texts = rows.map((row) => [row.generation_0, row.generation_1]);
const vectors = await embed({ embedder, texts: texts.flat() });
// The short-answer rule comes first. A pair that it decides gets a cosine above or below every threshold.
const ruleVerdicts = await withShortAnswerRule({ areEquivalent: async () => [] }).areEquivalent({}, texts);
const pairs = rows.map(({ prompt, similar }, i) => ({
  prompt,
  same: Boolean(similar),
  cosine: ruleVerdicts[i] === undefined ? dot(vectors[2 * i], vectors[2 * i + 1]) : ruleVerdicts[i] ? 2 : -2,
}));

/** The most accurate threshold, in hundredths; the median of those that tie. */
function findBestThreshold(sample) {
  const correctCounts = Array.from(
    { length: 100 },
    (_, t) => sample.filter((p) => p.cosine > t / 100 === p.same).length,
  );
  const best = correctCounts.flatMap((count, t) => (count === Math.max(...correctCounts) ? t / 100 : []));
  return best[Math.floor(best.length / 2)];
}

const thresholds = pairs.map(({ prompt }) => findBestThreshold(pairs.filter((other) => other.prompt !== prompt)));
const verdicts = pairs.map(({ cosine }, i) => cosine > thresholds[i]);
const [same, different] = [true, false].map((label) => pairs.filter((pair) => pair.same === label));
const truePositiveCount = pairs.filter((pair, i) => pair.same && verdicts[i]).length;
console.log({
  pairs: pairs.length,
  settledAsShort: ruleVerdicts.filter((verdict) => verdict !== undefined).length,
  majorityRate: Math.max(same.length, different.length) / pairs.length,
  threshold: findBestThreshold(pairs),
  auc: mean(same.flatMap((a) => different.map((b) => (Math.sign(a.cosine - b.cosine) + 1) / 2))),
  leavingOnePromptOut: {
    accuracy: mean(pairs.map((pair, i) => Number(pair.same === verdicts[i]))),
    f1: (2 * truePositiveCount) / (same.length + verdicts.filter(Boolean).length),
    thresholds: [0, 1].map((fraction) => quantile(thresholds, fraction)),
  },
});
