// Each loss is a function of one token's log-probability, so every engine trains with the same code.
import { clamp, mean } from "../util/numbers.ts";

export interface TokenLoss {
  loss: number;
  /** ∂loss/∂logprob */
  gradient: number;
}

export function computeCrossEntropy(logprob: number): TokenLoss {
  return { loss: -logprob, gradient: -1 };
}

export interface GrpoToken {
  logprob: number;
  /** Under the policy that sampled it. */
  oldLogprob: number;
  /** Under the cold-started model. */
  referenceLogprob: number;
  advantage: number;
}

export interface GrpoSettings {
  /** ε */
  clip: number;
  /** β */
  klWeight: number;
}

/** GRPO's clipped objective with a KL penalty, in verl's form. */
export function computeGrpoLoss(
  token: GrpoToken,
  settings: GrpoSettings,
): TokenLoss & { kl: number; clipped: boolean } {
  const policyLoss = computeClippedObjective(token, settings.clip);
  const kl = estimateKl(token);
  return {
    loss: policyLoss.loss + settings.klWeight * kl.loss,
    gradient: policyLoss.gradient + settings.klWeight * kl.gradient,
    kl: kl.loss,
    clipped: policyLoss.clipped,
  };
}

const MAX_LOG_RATIO = 20;
const DUAL_CLIP = 3;
const MAX_KL = 10;

function computeClippedObjective(
  { logprob, oldLogprob, advantage }: GrpoToken,
  ε: number,
): TokenLoss & { clipped: boolean } {
  const ρ = Math.exp(clamp(logprob - oldLogprob, -MAX_LOG_RATIO, MAX_LOG_RATIO));
  const clippedRatio = advantage >= 0 ? Math.min(ρ, 1 + ε) : clamp(ρ, 1 - ε, DUAL_CLIP);
  const clipped = clippedRatio !== ρ || Math.abs(logprob - oldLogprob) > MAX_LOG_RATIO;
  return { loss: -advantage * clippedRatio, gradient: clipped ? 0 : -advantage * ρ, clipped };
}

/** The k3 estimator, e^d − d − 1. Where its clamp binds there is no gradient. */
function estimateKl({ logprob, referenceLogprob }: GrpoToken): TokenLoss {
  const d = clamp(referenceLogprob - logprob, -MAX_LOG_RATIO, MAX_LOG_RATIO);
  const k = Math.expm1(d) - d;
  return k > MAX_KL ? { loss: MAX_KL, gradient: 0 } : { loss: k, gradient: -Math.expm1(d) };
}

export const AGGREGATIONS = ["token-mean", "sequence-mean"] as const;

/** What each sequence's token losses are multiplied by, before all are divided by the number of tokens. */
export function computeSequenceWeights(
  lengths: readonly number[],
  aggregation: (typeof AGGREGATIONS)[number],
): number[] {
  const meanLength = mean(lengths.filter((length) => length > 0));
  return lengths.map((length) => (aggregation === "token-mean" ? 1 : meanLength / length));
}
