import type { ModelRegistry } from "../../registry/model-registry.ts";
import type { JobOptions } from "../../util/progress.ts";
import type { Judge } from "./judge.ts";
import type { EvaluationReport } from "./report.ts";
import type { ResultCache } from "./result-cache.ts";
import type { PromptScheduler } from "./scheduler.ts";
import type { ScoreAnswers } from "./scoring.ts";
import type { EvalSettings } from "./settings.ts";

/** The components of one evaluation. A benchmark receives all of them; a helper picks those that it uses. */
export interface EvaluationContext extends PromptScheduler, Pick<JobOptions, "onProgress"> {
  settings: EvalSettings;
  registry: ModelRegistry;
  cache: ResultCache;
  report: EvaluationReport;
  /** Present if `settings.judge` is set. */
  judge?: Judge;
  /** Present if `settings.quality` is set, or the caller supplied a scorer. */
  scoreQuality?: ScoreAnswers;
}
