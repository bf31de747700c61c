// Creative Writing v3's rating: two-player TrueSkill, in which a large margin counts as several wins.

/** `margin` is the points of `a` minus those of `b`, summed over both orders. */
export interface Match {
  a: string;
  b: string;
  margin: number;
}

export interface Skill {
  mu: number;
  sigma: number;
}

const INITIAL_SKILL: Skill = { mu: 1200, sigma: 400 };
const BETA = 200;
const TAU = 4;
const MAX_WINS_PER_MATCH = 4;
const MAX_MARGIN = 45;
export const ANCHORS = { "deepseek/deepseek-r1": 1500, "meta-llama/llama-3.2-1b-instruct": 200 };

/** Updates are sequential, so the order of the matches matters. */
export function computeTrueSkill(matches: readonly Match[]): Map<string, Skill> {
  const skills = new Map<string, Skill>();
  const getSkill = (name: string): Skill => skills.getOrInsert(name, { ...INITIAL_SKILL });
  for (const { a, b, margin } of matches) {
    const [winner, loser] = (margin < 0 ? [b, a] : [a, b]).map(getSkill);
    const gameCount =
      Math.min(MAX_WINS_PER_MATCH, Math.ceil((MAX_WINS_PER_MATCH * Math.abs(margin)) / MAX_MARGIN)) || 1;
    for (let game = 0; game < gameCount; game++) updateSkills(winner, loser, margin === 0);
  }
  return skills;
}

function updateSkills(winner: Skill, loser: Skill, isDraw: boolean): void {
  const winnerVariance = winner.sigma ** 2 + TAU ** 2;
  const loserVariance = loser.sigma ** 2 + TAU ** 2;
  const c = Math.sqrt(2 * BETA ** 2 + winnerVariance + loserVariance);
  const t = (winner.mu - loser.mu) / c;
  // The draw probability is 0, so a draw uses the limits of v and w.
  const v = isDraw ? -t : computeInverseMillsRatio(t);
  const w = isDraw ? 1 : v * (v + t);
  winner.mu += (winnerVariance * v) / c;
  loser.mu -= (loserVariance * v) / c;
  winner.sigma = Math.sqrt(winnerVariance * (1 - (winnerVariance * w) / c ** 2));
  loser.sigma = Math.sqrt(loserVariance * (1 - (loserVariance * w) / c ** 2));
}

/** φ(t) ÷ Φ(t): by Φ's power series, or by Laplace's continued fraction where that series would cancel. */
function computeInverseMillsRatio(t: number): number {
  if (t < -3) {
    let fraction = -t;
    for (let k = 60; k > 0; k--) fraction = -t + k / fraction;
    return fraction;
  }
  const density = Math.exp((-t * t) / 2) / Math.sqrt(2 * Math.PI);
  if (t > 8) return density;
  let series = 0;
  for (let k = 1, term = t; series + term !== series; k += 2, term *= (t * t) / k) series += term;
  return density / (0.5 + density * series);
}

/** Ratings on the leaderboard's scale if both anchor models have matches, else the raw means. */
export function computeRatings(matches: readonly Match[]): Map<string, number> {
  const skills = computeTrueSkill(matches);
  const [highAnchorMu, lowAnchorMu] = Object.keys(ANCHORS).map((name) => skills.get(name)?.mu);
  const [highRating, lowRating] = Object.values(ANCHORS);
  const rescale = (mu: number): number =>
    highAnchorMu === undefined || lowAnchorMu === undefined
      ? mu
      : lowRating + ((mu - lowAnchorMu) * (highRating - lowRating)) / (highAnchorMu - lowAnchorMu);
  return new Map([...skills].map(([name, { mu }]) => [name, rescale(mu)]));
}
