// The study's variants: config overrides, and a `selector` function for `run` if the product has no such selector.
import { ngramSelector } from "../src/index.ts";

const selectByNovelFraction = (candidates, others) => ngramSelector(candidates, others, { first: true });
const selectByNoveltyAndLogprob = (candidates, others) =>
  selectByNovelFraction(candidates, others).map((novel, i) => novel + candidates[i].logprob / 4);

/** Compares a parent's children with the children that were kept so far, not with all candidates. */
function createKeptSetSelector() {
  const kept = new WeakSet();
  return (candidates, others) => {
    const keptCandidates = others.filter((other) => kept.has(other));
    const scores = selectByNovelFraction(candidates, keptCandidates);
    kept.add(candidates[scores.indexOf(Math.max(...scores))]);
    return scores;
  };
}

/** As in the paper, the ablations reward n-grams alone. */
const createLexicalVariant = (...overrides) => ({ overrides: ["rl.reward.semanticWeight=0", ...overrides] });

const sweep = [16, 32, 64, 128].flatMap((k) => [
  [`k${k}`, createLexicalVariant(`rl.branching.branchFactor=${k}`)],
  [`k${k}-no-reward`, { overrides: [`rl.branching.branchFactor=${k}`, "rl.method=grpo", "rl.branching.enabled=true"] }],
]);

export const VARIANTS = {
  grpo: { overrides: ["rl.method=grpo"] },
  lexical: createLexicalVariant(),
  dpwriter: {},
  "semantic-only": { overrides: ["rl.reward.semanticWeight=1"] },
  paper: { overrides: ["rl.reward.preset=paper"] },
  unlikeliness: { overrides: ["rl.method=unlikeliness"] },
  darling: { overrides: ["rl.method=darling"] },
  gapo: { overrides: ["rl.method=gapo"] },
  "no-threshold": createLexicalVariant("rl.reward.threshold=0"),
  "no-format-loss": createLexicalVariant("rl.formatWeight=0"),
  "no-branching": createLexicalVariant("rl.branching.enabled=false"),
  "embedding-selector": createLexicalVariant("rl.branching.selector=embedding"),
  "select-share": { ...createLexicalVariant(), selector: selectByNovelFraction },
  "select-kept": { ...createLexicalVariant(), selector: createKeptSetSelector() },
  "select-likely": { ...createLexicalVariant(), selector: selectByNoveltyAndLogprob },
  ...Object.fromEntries(sweep.filter(([name]) => name !== "k32")),
};
