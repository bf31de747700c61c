import { InputError } from "../util/errors.ts";
import { quantile, standardDeviation } from "../util/numbers.ts";

/** quality = scale × raw score + offset */
export interface Calibration {
  scale: number;
  offset: number;
}

export const UNCALIBRATED: Calibration = { scale: 1, offset: 0 };

/** The threshold and the penalties are on the scale of the paper's reward model. */
const THRESHOLD = 10;
const TARGET_STANDARD_DEVIATION = 5;

/**
 * Maps the median of `scores` to 10 and their standard deviation to 5. If scores tie at the median, the midpoint to the
 * next distinct score maps to 10 instead, except in version 1 of the reward.
 */
export function fitCalibration(scores: readonly number[], rewardVersion = 2): Calibration {
  if (scores.length < 2) {
    throw new InputError(
      `The quality scorer cannot be calibrated on the starting model's samples: only ${scores.length} were well formed ` +
        "and scored. Check the scorer, train the cold start longer, or raise limits.responseTokens",
    );
  }
  if (isConstant(scores)) return fitConstantScore(scores[0]);
  const scale = TARGET_STANDARD_DEVIATION / standardDeviation(scores);
  const center = rewardVersion === 1 ? quantile(scores, 0.5) : findPassBoundary(scores);
  return { scale, offset: THRESHOLD - scale * center };
}

export function isConstant(scores: readonly number[]): boolean {
  return scores.every((score) => areTied(score, scores[0]));
}

/** Scores that differ only by floating-point rounding, such as 0.1 + 0.2 and 0.3, are tied. */
function areTied(first: number, second: number): boolean {
  return Math.abs(first - second) <= 1e-12 * Math.max(Math.abs(first), Math.abs(second));
}

/** The median or, if scores tie there, the adjacent gap between distinct scores that divides them most evenly. */
function findPassBoundary(scores: readonly number[]): number {
  const median = quantile(scores, 0.5);
  const sorted = scores.toSorted((first, second) => first - second);
  const lower = sorted.filter((score) => score < median && !areTied(score, median));
  const higher = sorted.filter((score) => score > median && !areTied(score, median));
  if (scores.length - lower.length - higher.length < 2) return median;
  const neighbor = higher.length > lower.length ? higher[0] : lower[lower.length - 1];
  return (median + neighbor) / 2;
}

/** A constant has no rank, so its sign decides: a positive score passes, and 0 or a negative score fails. */
function fitConstantScore(score: number): Calibration {
  const scale = (2 * TARGET_STANDARD_DEVIATION) / (Math.abs(score) || 1);
  return {
    scale,
    offset: THRESHOLD + (score > 0 ? TARGET_STANDARD_DEVIATION : -TARGET_STANDARD_DEVIATION) - scale * score,
  };
}

export function calibrate(score: number, { scale, offset }: Calibration): number {
  return scale * score + offset;
}
