import { type Prompt, toMessages } from "../../method/prompt.ts";
import type { ModelRegistry } from "../../registry/model-registry.ts";
import { openScorer } from "../../registry/scorers.ts";
import { identifyScorer } from "../../registry/weights-identity.ts";
import { omitDevices, type ScorerSettings } from "../../scoring/settings.ts";
import type { Answered, Scorer } from "../../scoring/types.ts";
import { mapFailFast } from "../../util/abort.ts";
import { splitIntoChunks } from "../../util/numbers.ts";
import type { EvaluationReport } from "./report.ts";
import type { ResultCache } from "./result-cache.ts";

/** A score is undefined where the scorer failed. */
export type ScoreAnswers = (prompt: Prompt, answers: readonly string[]) => Promise<(number | undefined)[]>;

/** Records each of `scorer`'s scores in `report` as a judgment. */
export function createScoreAnswers(scorer: Scorer, report: EvaluationReport, signal: AbortSignal): ScoreAnswers {
  report.setup.scorer = scorer.name;
  return async (prompt, answers) => {
    const items = answers.map((answer) => ({ prompt, answer }));
    const scores = await scorer.score(items, signal);
    return scores.map((score) => report.recordJudgment(score, `${scorer.name} gave no score`));
  };
}

/** Opens a scorer whose scores are stored in `cache`. `baseModel` is the default model of a fluency scorer. */
export async function openCachedScorer(
  registry: ModelRegistry,
  cache: ResultCache,
  settings: ScorerSettings,
  baseModel?: string,
): Promise<Scorer> {
  const scorer = await openScorer(registry, settings, baseModel);
  // A judge has its own cache, and a user's module may have been edited since the last evaluation.
  if (!["model", "fluency", "server"].includes(settings.type)) return scorer;
  let weightsId: Promise<string> | undefined;
  return {
    ...scorer,
    async score(items, signal) {
      weightsId ??= identifyScorer(registry, settings, { base: baseModel });
      const keyPrefix = ["score", omitDevices(settings), scorer.name, await weightsId];
      const getKey = ({ prompt, answer }: Answered): unknown => [...keyPrefix, toMessages(prompt), answer];
      // A local model shares the prompt's prefill within a batch. A server's replies are cached one by one.
      const batches = settings.type === "server" ? splitIntoChunks(items, 1) : [items];
      const scores = await mapFailFast(
        batches,
        (batch, signal) => cache.getOrComputeMany(batch, getKey, (uncached) => scorer.score(uncached, signal)),
        signal,
      );
      return scores.flat();
    },
  };
}
