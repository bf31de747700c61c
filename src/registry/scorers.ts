import { loadChat } from "../model/chat/chat.ts";
import { type ModelConfig, readModelConfig } from "../model/config/model-config.ts";
import { removeCommitSuffix } from "../model/hub/model-name.ts";
import { resolveModel } from "../model/hub/resolve.ts";
import { loadTokenizer } from "../model/tokenizer/tokenizer.ts";
import { toScoredMessages } from "../scoring/scorers/exchange.ts";
import { createFluencyScorer } from "../scoring/scorers/fluency.ts";
import { createJudgeScorer } from "../scoring/scorers/judge.ts";
import { createWeightedScorer } from "../scoring/scorers/weighted.ts";
import type { ScorerSettings } from "../scoring/settings.ts";
import type { Answered, Scorer } from "../scoring/types.ts";
import type { DeviceName } from "../util/device.ts";
import { SettingError } from "../util/errors.ts";
import { importDefault } from "../util/user-module.ts";
import type { ModelRegistry } from "./model-registry.ts";

/** A user's own quality score. Anything but a finite number counts as a failure to score. */
export type ScoreFunction = (item: Answered) => number | undefined | Promise<number | undefined>;

/** Scores must not change from one day to the next, whatever a template prints. */
const SCORING_DATE = "2025-01-01";

export function createFunctionScorer(name: string, score: ScoreFunction): Scorer {
  if (typeof score !== "function") throw new SettingError(`${name}: a scorer must be a function`);
  const toFinite = (value: unknown): number | undefined => (Number.isFinite(value) ? (value as number) : undefined);
  return {
    name,
    score: (items) => Promise.all(items.map(async (item) => toFinite(await score(item)))),
    close: async () => {},
  };
}

/** `base` is the model that a fluency scorer takes if it names none. */
export function openScorer(registry: ModelRegistry, settings: ScorerSettings, base?: string): Promise<Scorer> {
  return registry.getOrOpen(["scorer", settings, base], async (): Promise<Scorer> => {
    switch (settings.type) {
      case "model":
      case "fluency":
        return openLocalScorer(registry, settings.type, settings.model ?? base, settings.device);
      case "server":
        return (await import("../scoring/scorers/reward-server.ts")).openRewardServer(settings, registry.options);
      case "judge":
        return createJudgeScorer(await registry.openChat(settings.model), {
          ...settings,
          onProgress: registry.options.onProgress,
        });
      case "module":
        return createFunctionScorer(settings.path, await importDefault(settings.path));
      case "sum": {
        const parts = settings.parts.map(async (part) => ({
          ...part,
          scorer: await openScorer(registry, part.scorer, base),
        }));
        return createWeightedScorer(await Promise.all(parts));
      }
    }
  });
}

async function openLocalScorer(
  registry: ModelRegistry,
  type: "model" | "fluency",
  name?: string,
  device?: DeviceName,
): Promise<Scorer> {
  if (name === undefined) throw new SettingError("A fluency scorer needs a model");
  const readerVersion = registry.options.modelReaderVersion;
  const readConfig = (directory: string): Promise<ModelConfig> => readModelConfig(directory, readerVersion);
  const { directory } = await resolveModel(name, { ...registry.options, check: readConfig });
  const { padTokenId } = await readConfig(directory);
  const tokenizer = await loadTokenizer(directory, [], readerVersion);
  const chat = await loadChat(directory, tokenizer, { date: SCORING_DATE });
  const model = await (await registry.getLocalEngine(device)).openFrozen(
    { ...registry.options, directory, tokenizer },
    type === "model" ? "score" : "write",
  );
  const displayName = removeCommitSuffix(name);
  if (type === "fluency") return createFluencyScorer(displayName, model, tokenizer, chat);
  return {
    name: displayName,
    close: () => model.close(),
    async score(items, signal) {
      const sequences = items.map((item) => trimPadding(chat.conversation(toScoredMessages(item)), padTokenId));
      const fitting = sequences.filter(({ length }) => length <= model.contextLength);
      const scores = await model.computeLastHiddenStates(fitting, signal);
      return sequences
        .map((tokens) => scores[fitting.indexOf(tokens)]?.[0])
        .map((s) => (Number.isFinite(s) ? s : undefined));
    },
  };
}

/**
 * transformers reads the score at the last token that is not `padTokenId`, which may be the template's end of turn.
 * Attention is causal, so the tokens after that one do not affect the score.
 */
function trimPadding(tokens: number[], padTokenId?: number): number[] {
  return tokens.slice(0, tokens.findLastIndex((id) => id !== padTokenId) + 1);
}
