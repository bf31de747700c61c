// Opens everything that a later stage needs before training starts, so that a configuration error is reported early.
import { getPlannedAspects } from "../method/format.ts";
import type { Prompt } from "../method/prompt.ts";
import { findCheckpoint } from "../model/checkpoint/metadata.ts";
import { ModelRegistry } from "../registry/model-registry.ts";
import type { StageName } from "../run/directory.ts";
import { isServer, listScorerParts, type ModelSettings, type ScorerSettings } from "../scoring/settings.ts";
import {
  listEmbedders,
  loadUserMethod,
  openMethod,
  openQualityScorer,
  openSelector,
  type UserFunctions,
} from "../train/choose-method.ts";
import { shouldBranch } from "../train/settings.ts";
import { SettingError } from "../util/errors.ts";
import { importDefault, MODULE_PATH } from "../util/user-module.ts";
import type { Config } from "./config/schema.ts";
import { checkEvaluation } from "./eval-stage.ts";
import type { RunContext } from "./run-context.ts";

/** Imports the user's modules, and checks what `loadConfig` cannot: whether a user's method can branch in `format`. */
export async function validateUserModules(
  { rl, quality, format }: Config,
  userFunctions: UserFunctions,
): Promise<void> {
  if (!rl) return;
  const scorerPaths = listScorerParts(quality).flatMap((scorer) => (scorer.type === "module" ? scorer.path : []));
  for (const name of [rl.method, rl.branching.selector, ...scorerPaths]) {
    if (MODULE_PATH.test(name)) await importDefault(name);
  }
  if (shouldBranch(rl, await loadUserMethod(userFunctions, rl)) && getPlannedAspects(format).length === 0) {
    throw new SettingError(`format.layout=${format.layout} has no plan to branch in: set rl.branching.enabled=false`);
  }
}

/** Models are opened in temporary registries, so that they hold no memory during earlier stages. */
export async function runPreflightChecks(
  context: RunContext,
  prompts: readonly Prompt[],
  only?: StageName,
): Promise<void> {
  const { config, training } = context;
  const { sft, rl } = config;
  const parentRegistry = context.scoring.registry;
  if (rl && only !== "sft" && !(await findCheckpoint(training.paths.rl))) {
    await using registry = new ModelRegistry(parentRegistry.options, parentRegistry);
    const scoring = { ...context.scoring, registry };
    const instructions = prompts.map(({ instruction }) => instruction);
    for (const embedder of rl.reward.version === 1 ? [] : listEmbedders(scoring, rl)) {
      await (await registry.openEmbedder(embedder)).assertReadable(instructions, training.signal);
    }
    // Without a cold start, RL opens the other models immediately.
    if (sft && !only) {
      if (shouldBranch(rl, await openMethod(scoring, rl))) await openSelector(scoring, rl);
      await openQualityScorer(scoring);
      if (!scoring.userFunctions.quality) await pingJudges(registry, listJudges(config.quality));
    }
  }
  if (only) return;
  for (const evaluation of config.eval ?? []) {
    await using registry = new ModelRegistry(parentRegistry.options, parentRegistry);
    const settings = await checkEvaluation(config, { ...context.scoring, registry }, evaluation);
    await pingJudges(registry, [settings.judge, ...listJudges(settings.quality)]);
  }
}

function listJudges(scorer?: ScorerSettings): ModelSettings[] {
  return (scorer ? listScorerParts(scorer) : []).flatMap((part) => (part.type === "judge" ? part.model : []));
}

/** Opening a remote judge sends no request, so this requests a few tokens. The response is cached with the run. */
async function pingJudges(registry: ModelRegistry, judges: readonly (ModelSettings | undefined)[]): Promise<void> {
  for (const judge of judges.filter(isServer)) {
    const chat = await registry.openChat(judge);
    const messages = [{ role: "user", content: "Say OK." } as const];
    const request = { messages, maxTokens: 16, temperature: 0, accept: () => true };
    const { failure } = await chat.ask(request, registry.options.signal);
    if (failure === undefined) continue;
    registry.options.onProgress?.({ type: "warning", message: `The judge ${chat.name} did not answer: ${failure}` });
  }
}
