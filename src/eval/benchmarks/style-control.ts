// Arena-Hard's style control: a logistic regression that separates a model's win rate from length and Markdown effects.
import { findMax, range, sum } from "../../util/numbers.ts";

export interface MarkdownCounts {
  header_count: Record<string, number>;
  list_count: Record<string, number>;
  bold_count: Record<string, number>;
}

/** An answer row's `metadata`, under the benchmark's names. */
export interface StyleCounts extends MarkdownCounts {
  token_len: number;
}

export function countMarkdown(answer: string): MarkdownCounts {
  let text = answer;
  // The benchmark deletes a fenced block's text wherever it occurs, and leaves the fences.
  for (const [, code] of answer.matchAll(/```([^`]*)```/g)) text = text.replaceAll(code, "");
  const countMatches = (pattern: RegExp): number => text.match(pattern)?.length ?? 0;
  const countLines = (start: string): number => countMatches(new RegExp(`(?<![^\\n])${start}\\s`, "gu"));
  return {
    header_count: Object.fromEntries(range(6, 1).map((level) => [`h${level}`, countLines(`#{${level}}`)])),
    list_count: { ordered: countLines("[^\\S\\n]*\\p{Nd}+\\."), unordered: countLines("[^\\S\\n]*[-*+]") },
    bold_count: { "**": countMatches(/\*\*[^*\n]+\*\*/g), __: countMatches(/__[^_\n]+__/g) },
  };
}

export async function measureStyle(answer: string): Promise<StyleCounts> {
  const { countTokens } = await import("gpt-tokenizer/encoding/o200k_base");
  return { token_len: countTokens(answer, { disallowedSpecial: new Set() }), ...countMarkdown(answer) };
}

/** Length, then the density of headers, lists and bold, each relative to the baseline's. */
export function computeStyleFeatures(answerStyle: StyleCounts, baseline: StyleCounts): number[] {
  const densities = (["header_count", "list_count", "bold_count"] as const).map((kind) => {
    const [x, y] = [answerStyle, baseline].map((style) => sum(Object.values(style[kind])) / (style.token_len + 1));
    return (x - y) / (x + y + 1);
  });
  return [
    (answerStyle.token_len - baseline.token_len) / (answerStyle.token_len + baseline.token_len || 1),
    ...densities,
  ];
}

/** One model's battles against the baseline on one question. */
export interface Battles {
  model: number;
  count: number;
  /** The fraction of battles won. A tie counts as half. */
  winRate: number;
  features: readonly number[];
}

/** L2 penalty that keeps the fit finite for a model that won or lost every battle. It is negligible otherwise. */
const RIDGE = 1e-6;
const MAX_STEP_SIZE = 3;

/** Win probabilities against the baseline at the pool's mean style. Fits logit = θ_model + γ·z by Newton's method. */
export function computeControlledWinRates(battles: readonly Battles[], modelCount: number): number[] {
  const columns = standardizeFeatures(battles);
  const parameterCount = modelCount + columns.length;
  const weights = new Float64Array(parameterCount);
  // A row of the design matrix is sparse: a 1 in its model's column, then the features.
  const columnIndices = range(columns.length + 1, modelCount - 1);
  const x = new Float64Array(columns.length + 1).fill(1);
  for (let iteration = 0; iteration < 50; iteration++) {
    // The Hessian, with the gradient as its last column.
    const system = range(parameterCount).map(() => new Float64Array(parameterCount + 1));
    for (let i = 0; i < parameterCount; i++) {
      system[i][i] = RIDGE;
      system[i][parameterCount] = -RIDGE * weights[i];
    }
    for (let row = 0; row < battles.length; row++) {
      const { model, count, winRate } = battles[row];
      columnIndices[0] = model;
      let logit = weights[model];
      for (let i = 1; i < x.length; i++) {
        x[i] = columns[i - 1][row];
        logit += weights[columnIndices[i]] * x[i];
      }
      const probability = sigmoid(logit);
      for (let i = 0; i < x.length; i++) {
        const equation = system[columnIndices[i]];
        equation[parameterCount] += count * (winRate - probability) * x[i];
        for (let j = 0; j < x.length; j++)
          equation[columnIndices[j]] += count * probability * (1 - probability) * x[i] * x[j];
      }
    }
    const step = solveLinearSystem(system);
    const stepSize = findMax(step.map(Math.abs));
    for (let i = 0; i < parameterCount; i++) weights[i] += step[i] * Math.min(1, MAX_STEP_SIZE / stepSize);
    if (stepSize < 1e-6) break;
  }
  return range(modelCount).map((model) => sigmoid(weights[model]));
}

const sigmoid = (logit: number): number => 1 / (1 + Math.exp(-logit));

/** `[feature][row]`, z-scored over single battles. A feature that never varies is 0. */
function standardizeFeatures(battles: readonly Battles[]): number[][] {
  const battleCount = sum(battles.map(({ count }) => count));
  return range(battles[0].features.length).map((i) => {
    const featureMean = sum(battles.map(({ count, features }) => count * features[i])) / battleCount;
    const sumOfSquares = sum(battles.map(({ count, features }) => count * (features[i] - featureMean) ** 2));
    const standardDeviation = Math.sqrt(sumOfSquares / (battleCount - 1));
    return battles.map(({ features }) =>
      standardDeviation > 1e-12 ? (features[i] - featureMean) / standardDeviation : 0,
    );
  });
}

/** Gauss-Jordan, in place. The matrix is positive definite, so it needs no pivoting. */
function solveLinearSystem(system: Float64Array[]): number[] {
  for (const [i, pivot] of system.entries()) {
    for (const row of system) {
      const factor = row === pivot ? 0 : row[i] / pivot[i];
      for (let j = i; j < row.length; j++) row[j] -= factor * pivot[j];
    }
  }
  return system.map((row, i) => row[system.length] / row[i]);
}
