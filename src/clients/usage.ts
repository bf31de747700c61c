import type { Usage } from "./types.ts";

export type TokenCounts = Pick<Usage, "promptTokens" | "completionTokens">;

/** Per million tokens. */
export interface Prices {
  prompt: number;
  completion: number;
}

/** Running totals of a model's calls. */
export class UsageTracker {
  private readonly prices?: Prices;
  private readonly totals: Usage = { calls: 0, cachedCalls: 0, promptTokens: 0, completionTokens: 0 };

  constructor(prices?: Prices) {
    this.prices = prices;
  }

  recordCall({ promptTokens, completionTokens }: TokenCounts): void {
    this.totals.calls++;
    this.totals.promptTokens += promptTokens;
    this.totals.completionTokens += completionTokens;
  }

  recordCacheHit(): void {
    this.totals.cachedCalls++;
  }

  getUsage(): Usage {
    const { totals, prices } = this;
    if (!prices) return { ...totals };
    const cost = (totals.promptTokens * prices.prompt + totals.completionTokens * prices.completion) / 1e6;
    return { ...totals, cost };
  }
}
