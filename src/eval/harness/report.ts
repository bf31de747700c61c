import type { RawDraft } from "../../method/answers.ts";

/** Accumulates the counts, failures, caveats and setup that `result.json` stores beside the metrics. */
export class EvaluationReport {
  /** The evaluated model's name. When answers come from files, it may be empty until they have been read. */
  model = "";
  readonly counts = { drafts: 0, brokenDrafts: 0, cutDrafts: 0, judgments: 0, failedJudgments: 0 };
  readonly failures: Record<string, number> = {};
  readonly caveats = new Set<string>();
  readonly setup: Record<string, string> = {};
  /** The number of drafts whose request failed, and so have no answer to judge. */
  failedGenerationCount = 0;

  recordDraft({ answer, problem, cut }: RawDraft & { cut?: boolean }): void {
    this.counts.drafts++;
    if (answer === undefined) this.failedGenerationCount++;
    if (cut) this.counts.cutDrafts++;
    if (problem) this.recordFailure("brokenDrafts", `draft: ${problem}`);
  }

  /** Counts a judgment and returns its `verdict`. An undefined `verdict` is a failure, counted under `reason`. */
  recordJudgment<T>(verdict: T | undefined, reason = "the file holds no valid verdict"): T | undefined {
    this.counts.judgments++;
    if (verdict === undefined) this.recordFailure("failedJudgments", `judgment: ${reason}`);
    return verdict;
  }

  private recordFailure(counter: "brokenDrafts" | "failedJudgments", reason: string): void {
    this.counts[counter]++;
    this.failures[reason] = (this.failures[reason] ?? 0) + 1;
  }
}
